//! The flags that choose tokens.

use std::hash::{BuildHasher, RandomState};

use vkgraph::gguf::Metadata;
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
    pub seed: Option<u64>,
}

impl SamplingFlags {
    /// Each setting is the flag's, or else that of a file with this metadata, or else the default.
    pub fn sampling(&self, metadata: &Metadata) -> Outcome<Sampling> {
        let mut given = Sampling::default();
        given.stages.clone_from(&self.samplers);
        given.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        // `or_from` takes a flag that equals the default for none, so the file's key is removed
        // before it, and the flag is assigned again after it.
        let mut metadata = metadata.clone();
        for key in self.assign(&mut given) {
            metadata.remove(&format!("general.sampling.{key}"));
        }
        Sampler::new(&given).map_err(|error| Failure::Usage(error.to_string()))?;
        let mut sampling = given.or_from(&metadata)?;
        self.assign(&mut sampling);
        Ok(sampling)
    }

    /// Assigns the flags that are given, and returns the keys that they override.
    fn assign(&self, to: &mut Sampling) -> Vec<&'static str> {
        let keys = [
            self.temp.map(|flag| to.temperature = flag).map(|()| "temp"),
            self.top_k.map(|flag| to.top_k = flag).map(|()| "top_k"),
            self.top_p.map(|flag| to.top_p = flag).map(|()| "top_p"),
            self.min_p.map(|flag| to.min_p = flag).map(|()| "min_p"),
            self.repeat_penalty.map(|flag| to.repeat_penalty = flag).map(|()| "penalty_repeat"),
            self.repeat_last_n.map(|flag| to.repeat_window = flag).map(|()| "penalty_last_n"),
            self.xtc_probability.map(|flag| to.xtc_probability = flag).map(|()| "xtc_probability"),
            self.xtc_threshold.map(|flag| to.xtc_threshold = flag).map(|()| "xtc_threshold"),
            self.mirostat.map(|flag| to.mirostat = flag).map(|()| "mirostat"),
            self.mirostat_ent.map(|flag| to.mirostat_tau = flag).map(|()| "mirostat_tau"),
            self.mirostat_lr.map(|flag| to.mirostat_eta = flag).map(|()| "mirostat_eta"),
        ];
        keys.into_iter().flatten().collect()
    }
}
