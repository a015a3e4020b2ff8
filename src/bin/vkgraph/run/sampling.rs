//! The flags that choose tokens.

use std::hash::{BuildHasher, RandomState};

use vkgraph::llm::{Sampler, Sampling, Stage};

use crate::console::{Failure, Outcome};

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (a setting in the model's file replaces the default)")]
pub struct SamplingFlags {
    /// The temperature; 0 always takes the likeliest token [default: 0.8]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// Keeps this many of the likeliest tokens; 0 keeps all [default: 40]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Keeps the likeliest tokens until they have this share of the probability [default: 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Drops tokens with less than this share of the likeliest's probability [default: 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, makes recent tokens less likely [default: 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// How many tokens count as recent [default: 64]
    #[arg(long, value_name = "N")]
    repeat_last_n: Option<usize>,
    /// How often all but the least likely of the tokens above the threshold are dropped
    /// [default: 0]
    #[arg(long, value_name = "P")]
    xtc_probability: Option<f32>,
    /// That threshold [default: 0.1]
    #[arg(long, value_name = "P")]
    xtc_threshold: Option<f32>,
    /// The samplers in order [default: penalties;top_k;top_p;min_p;xtc;temperature]
    #[arg(long, value_name = "LIST", value_delimiter = ';')]
    samplers: Option<Vec<Stage>>,
    /// Draws by this version of Mirostat, 1 or 2 [default: 0, none]
    #[arg(long, value_name = "N")]
    mirostat: Option<usize>,
    /// The surprise that Mirostat aims at, in bits a token [default: 5]
    #[arg(long, value_name = "TAU")]
    mirostat_ent: Option<f32>,
    /// Mirostat's learning rate [default: 0.1]
    #[arg(long, value_name = "ETA")]
    mirostat_lr: Option<f32>,
    /// Makes the answer repeatable [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingFlags {
    /// What no flag gives stays unset, for the model's file.
    pub fn sampling(&self) -> Outcome<Sampling> {
        fn assign<T>(setting: &mut T, flag: Option<T>) {
            if let Some(value) = flag {
                *setting = value;
            }
        }
        let mut sampling = Sampling::unset();
        assign(&mut sampling.temperature, self.temp);
        assign(&mut sampling.top_k, self.top_k);
        assign(&mut sampling.top_p, self.top_p);
        assign(&mut sampling.min_p, self.min_p);
        assign(&mut sampling.repeat_penalty, self.repeat_penalty);
        assign(&mut sampling.repeat_window, self.repeat_last_n);
        assign(&mut sampling.xtc_probability, self.xtc_probability);
        assign(&mut sampling.xtc_threshold, self.xtc_threshold);
        assign(&mut sampling.mirostat, self.mirostat);
        assign(&mut sampling.mirostat_tau, self.mirostat_ent);
        assign(&mut sampling.mirostat_eta, self.mirostat_lr);
        sampling.stages = self.samplers.clone();
        sampling.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Sampler::new(&sampling).map_err(|error| Failure::Usage(error.to_string()))?;
        Ok(sampling)
    }
}
