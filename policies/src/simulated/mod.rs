use rubrium_actors::Registry;

pub fn register(registry: Registry) -> Registry {
    registry
}
