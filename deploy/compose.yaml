# One machine with two GPUs: the trainer, its judge and a trace viewer. docs/guides/deploy.md lists the variables.
name: rubrium

services:
  trainer:
    image: rubrium
    build: { context: .., dockerfile: deploy/Dockerfile }
    command:
      - run
      - ${SCENARIO:-evorubric}
      - --data=tasks.jsonl
      - --out=runs/${RUN:-first}
      - --resume
      - --set=models.policy.weights=${POLICY:-Qwen/Qwen3-1.7B}
      - --set=models.initial.weights=${POLICY:-Qwen/Qwen3-1.7B}
      - --set=models.judge.type=openai
      - --set=models.judge.url=http://judge:8000/v1
      - --set=models.judge.key_env=JUDGE_API_KEY
    environment:
      JUDGE_API_KEY: ${JUDGE_API_KEY:?choose any secret for the judge}
      HF_TOKEN:
      # Jaeger takes traces, but no metrics.
      OTEL_EXPORTER_OTLP_TRACES_ENDPOINT: http://traces:4318/v1/traces
    user: ${RUN_AS:-1000:1000}
    volumes: ["${WORK:?name the folder that holds tasks.jsonl}:/work"]
    init: true
    # SIGTERM makes it write a checkpoint.
    stop_grace_period: 15m
    depends_on:
      judge: { condition: service_healthy }
      traces: { condition: service_started }
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["0"], capabilities: [gpu] }]

  judge:
    image: vllm/vllm-openai:v0.11.0
    command: [--model, "${JUDGE:-Qwen/Qwen3-14B}"]
    environment:
      VLLM_API_KEY: ${JUDGE_API_KEY:?choose any secret for the judge}
      HF_TOKEN:
    volumes: [judge-weights:/root/.cache/huggingface]
    shm_size: 8gb
    restart: unless-stopped
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://localhost:8000/health')"]
      interval: 10s
      # Long enough to download its weights.
      start_period: 1h
    deploy:
      resources:
        reservations:
          devices: [{ driver: nvidia, device_ids: ["1"], capabilities: [gpu] }]

  traces:
    image: jaegertracing/jaeger:2.13.0
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0
    ports: ["127.0.0.1:16686:16686"]

volumes:
  judge-weights:
