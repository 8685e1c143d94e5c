//! A mean over seeds, with its confidence interval.

use serde::{Deserialize, Serialize};
use statrs::{
    distribution::{ContinuousCDF, StudentsT},
    statistics::Statistics,
};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Estimate {
    pub mean: f64,
    /// Half of Student's 95% interval. One seed gives none.
    pub margin: Option<f64>,
}

impl Estimate {
    pub fn of(values: &[f64]) -> Option<Self> {
        let count = values.len() as f64;
        let t = StudentsT::new(0.0, 1.0, count - 1.0).ok().map(|t| t.inverse_cdf(0.975));
        let margin = t.map(|t| t * values.std_dev() / count.sqrt());
        (!values.is_empty()).then(|| Self { mean: values.mean(), margin })
    }
}

#[cfg(test)]
mod tests {
    use super::Estimate;

    #[test]
    fn margins_are_those_of_scipy() {
        // scipy.stats.t.interval(0.95, n - 1, scale=scipy.stats.sem(x))[1], for x = [sin(k) for k in range(n)]
        let scipy = [
            (2, 5.345951306259838),
            (3, 1.2583147181892713),
            (5, 0.8489468625812892),
            (10, 0.4957965984011165),
            (200, 0.09872219213067254),
        ];
        for (count, margin) in scipy {
            let values: Vec<f64> = (0..count).map(|k| f64::from(k).sin()).collect();
            let found = Estimate::of(&values).unwrap().margin.unwrap();
            assert!((found - margin).abs() < 1e-8, "{count}: {found}");
        }
    }

    #[test]
    fn one_seed_has_a_mean_but_no_interval() {
        assert!(matches!(Estimate::of(&[0.25]), Some(Estimate { mean: 0.25, margin: None })));
        assert!(Estimate::of(&[]).is_none());
    }
}
