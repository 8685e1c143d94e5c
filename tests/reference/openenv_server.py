"""Environments made with OpenEnv's own SDK: `counter` has an action, and `tools` lists tools as MCP does."""

import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, MCPEnvironment, Observation, State, create_app
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Add(Action):
    """Adds to the count."""

    amount: int


class Count(Observation):
    count: int


class Counter(Environment):
    state = State()

    def reset(self, seed=None, episode_id=None, target=0):
        self.count, self.target = 0, target
        return Count(count=0)

    def step(self, action, timeout_s=None, **more):
        self.count += action.amount
        done = self.count == self.target
        return Count(count=self.count, reward=1 if done else -0.25, done=done, metadata={"target": self.target})


class Tools(MCPEnvironment):
    state = State()

    def __init__(self):
        server = FastMCP("tools")

        @server.tool
        def add(amount: int) -> str:
            """Adds ten."""
            return str(amount + 10)

        super().__init__(server)

    def reset(self, seed=None, episode_id=None, **more):
        return Observation()

    def _step_impl(self, action, timeout_s=None, **more):
        return Observation()


kinds = {"counter": (Counter, Add, Count), "tools": (Tools, CallToolAction, CallToolObservation)}
uvicorn.run(create_app(*kinds[sys.argv[1]]), host="127.0.0.1", port=int(sys.argv[-1]))
