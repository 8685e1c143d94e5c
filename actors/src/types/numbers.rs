//! Lists of numbers that outlast JSON, which writes NaN as null.

use std::ops::Deref;

use serde::{Deserialize, Serialize};

/// NaN stands for a missing one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<Option<f64>>")]
pub struct Numbers(pub Vec<f64>);

impl From<Vec<Option<f64>>> for Numbers {
    fn from(logged: Vec<Option<f64>>) -> Self {
        Self(logged.into_iter().map(|number| number.unwrap_or(f64::NAN)).collect())
    }
}

impl Numbers {
    pub fn present(&self) -> impl Iterator<Item = f64> {
        self.iter().copied().filter(|number| !number.is_nan())
    }
}

impl Deref for Numbers {
    type Target = [f64];

    fn deref(&self) -> &[f64] {
        &self.0
    }
}
