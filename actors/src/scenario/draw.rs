//! Draws a scenario's wiring.

use super::Scenario;

impl Scenario {
    pub fn to_mermaid(&self) -> String {
        // Numbered, since a node's own name may be a Mermaid keyword such as `end`.
        let nodes = self.captions().enumerate().map(|(n, lines)| format!("  n{n}[\"{}\"]\n", lines.join("<br>")));
        let edges = self
            .edges()
            .map(|(from, to, label)| format!("  n{from} -->|\"{}\"| n{to}\n", label.replace('"', "#quot;")));
        format!("flowchart TD\n{}", nodes.chain(edges).collect::<String>())
    }

    pub fn to_dot(&self) -> String {
        let nodes = self.captions().enumerate().map(|(n, lines)| format!("  n{n} [label={:?}];\n", lines.join("\n")));
        let edges = self.edges().map(|(from, to, label)| format!("  n{from} -> n{to} [label={label:?}];\n"));
        format!("digraph {{\n  node [shape=box];\n{}}}\n", nodes.chain(edges).collect::<String>())
    }

    fn captions(&self) -> impl Iterator<Item = [String; 2]> {
        self.nodes.iter().map(|(name, node)| {
            let resource = node.ports.model.as_ref().or(node.ports.trains.as_ref()).or(node.ports.store.as_ref());
            [name.clone(), resource.map_or(node.role_name.into(), |used| format!("{} ({used})", node.role_name))]
        })
    }

    fn edges(&self) -> impl Iterator<Item = (usize, usize, String)> {
        let inputs =
            self.nodes.values().enumerate().flat_map(|(to, node)| node.inputs.iter().map(move |edge| (to, edge)));
        inputs.filter_map(|(to, (port, source))| {
            let (from, _, node) = self.nodes.get_full(&source.node)?;
            let output = node.ports.outputs[source.output].0;
            let is_plain = node.ports.outputs.len() == 1 || output == port;
            Some((from, to, if is_plain { port.clone() } else { format!("{output} as {port}") }))
        })
    }
}
