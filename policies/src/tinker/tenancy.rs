//! Keeps the models that share a server from changing each other's weights.

use std::{
    cell::RefCell,
    rc::{Rc, Weak},
};

use anyhow::{Result, ensure};
use reqwest::Url;

thread_local!(static TENANTS: RefCell<Vec<Weak<Tenant>>> = const { RefCell::new(Vec::new()) });

/// One model's use of a server, for as long as it is loaded.
pub struct Tenant {
    pub url: Url,
    pub has_own_weights: bool,
    pub changes_base_model: bool,
}

impl Tenant {
    pub fn move_in(self) -> Result<Rc<Self>> {
        ensure!(
            self.neighbours().iter().all(|other| !other.changes_base_model && !self.changes_base_model),
            "training on {} changes the weights of every model that it samples, so it can hold only one. \
             Use `lora`, with Megatron's `merge_lora` set to false, or put the others on another server",
            self.url
        );
        let tenant = Rc::new(self);
        TENANTS.with_borrow_mut(|tenants| tenants.push(Rc::downgrade(&tenant)));
        Ok(tenant)
    }

    /// This thread's other models on the same server.
    pub fn neighbours(&self) -> Vec<Rc<Self>> {
        let is_neighbour = |other: &Rc<Self>| other.url == self.url && !std::ptr::eq(&**other, self);
        TENANTS.with_borrow(|tenants| tenants.iter().filter_map(Weak::upgrade).filter(is_neighbour).collect())
    }
}
