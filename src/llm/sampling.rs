//! The settings of a sampler, and the defaults that a model's file gives them.

use std::ops::RangeInclusive;
use std::str::FromStr;

use crate::gguf::Metadata;
use crate::{Error, Result};

const MAX_STAGES: usize = 32;
/// Stages of llama.cpp that do nothing until a setting which no file holds turns them on.
const IDLE_STAGES: [&str; 4] = ["dry", "topnsigma", "typ", "typp"];

/// How a [`Sampler`](super::Sampler) chooses. The defaults named here are those of
/// [`Sampling::default`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the positive logits of recent tokens, and multiplies their negative ones. The
    /// default, 1, changes nothing.
    pub repeat_penalty: f32,
    /// How many tokens count as recent: 64 by default.
    pub repeat_window: usize,
    /// Keeps this many of the likeliest tokens, or all for 0: 40 by default.
    pub top_k: usize,
    /// Keeps the likeliest of those until they have this share of the probability: 0.95.
    pub top_p: f32,
    /// Drops tokens that have less than this share of the likeliest's probability: 0.05.
    pub min_p: f32,
    /// How often all but the least likely of the tokens above `xtc_threshold` are dropped: 0.
    pub xtc_probability: f32,
    /// The probability from which a token may be dropped in that way: 0.1.
    pub xtc_threshold: f32,
    /// Divides the logits: 0.8 by default. With 0 the likeliest token is always taken.
    pub temperature: f32,
    /// The order of the stages above. By default it is that of the fields, as in llama.cpp.
    pub stages: Option<Vec<Stage>>,
    /// With 1 or 2, that version of Mirostat draws the token: 0.
    pub mirostat: usize,
    /// The surprise that Mirostat aims at, in bits a token: 5.
    pub mirostat_tau: f32,
    /// Mirostat's learning rate: 0.1.
    pub mirostat_eta: f32,
    /// The same seed gives the same choices.
    pub seed: u64,
    /// Whether a generation first applies [`Self::or_from`] with the model's file. It is false by
    /// default, and true in `GenerateOptions::default()`.
    pub defers_to_model: bool,
}

/// One step that changes or drops the candidates for the next token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// See [`Sampling::repeat_penalty`].
    Penalties,
    /// See [`Sampling::top_k`].
    TopK,
    /// See [`Sampling::top_p`].
    TopP,
    /// See [`Sampling::min_p`].
    MinP,
    /// See [`Sampling::xtc_probability`].
    Xtc,
    /// See [`Sampling::temperature`].
    Temperature,
}

impl Stage {
    const ALL: [Self; 6] =
        [Self::Penalties, Self::TopK, Self::TopP, Self::MinP, Self::Xtc, Self::Temperature];
}

impl FromStr for Stage {
    type Err = Error;

    /// Reads llama.cpp's names, such as `top_k`.
    fn from_str(name: &str) -> Result<Self> {
        match normalized(name).as_str() {
            "penalties" => Ok(Self::Penalties),
            "topk" => Ok(Self::TopK),
            "topp" | "nucleus" => Ok(Self::TopP),
            "minp" => Ok(Self::MinP),
            "xtc" => Ok(Self::Xtc),
            "temperature" | "temp" => Ok(Self::Temperature),
            _ => Err(Error::Unsupported(format!(
                "the sampler {name:?} is not one of penalties, top_k, top_p, min_p, xtc and \
                 temperature"
            ))),
        }
    }
}

fn normalized(name: &str) -> String {
    name.trim().to_lowercase().replace(['_', '-'], "")
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            repeat_penalty: 1.0,
            repeat_window: 64,
            top_k: 40,
            top_p: 0.95,
            min_p: 0.05,
            xtc_probability: 0.0,
            xtc_threshold: 0.1,
            temperature: 0.8,
            stages: None,
            mirostat: 0,
            mirostat_tau: 5.0,
            mirostat_eta: 0.1,
            seed: 0,
            defers_to_model: false,
        }
    }
}

impl Sampling {
    /// These settings, with those of a file's `general.sampling.*` in place of each that has its
    /// default value. The result no longer [defers](Self::defers_to_model), so a setting that is
    /// assigned to it holds even if it equals the default.
    ///
    /// # Errors
    /// If a setting is out of its range. The error names the key if it came from the file.
    pub fn or_from(&self, metadata: &Metadata) -> Result<Self> {
        let (file, default) = (FileSettings(metadata), Self::default());
        let mut result = Self { defers_to_model: false, ..self.clone() };
        result.mirostat = match self.mirostat {
            0 => file.mirostat()?,
            version @ (1 | 2) => version,
            other => return Err(out_of_range("the version of Mirostat", other, "0, 1 or 2")),
        };
        let mut stages = match &self.stages {
            Some(stages) => stages.clone(),
            // Mirostat takes the place of the stages that drop tokens.
            None if result.mirostat > 0 => vec![Stage::Temperature],
            None => file.stages()?,
        };

        for (field, key, name, range) in NUMBERS {
            let value = field(&mut result);
            if *value == *field(&mut default.clone()) {
                *value = file.number(key, &range)?.unwrap_or(*value);
            } else if !range.values.contains(value) {
                return Err(out_of_range(name, value, range.words));
            }
        }
        // In llama.cpp, a negative top-k is none, and a negative window is the whole context.
        if self.top_k == default.top_k
            && let Some(count) = file.integer("top_k")?
        {
            result.top_k = count.try_into().unwrap_or(0);
        }
        if self.repeat_window == default.repeat_window
            && let Some(count) = file.integer("penalty_last_n")?
        {
            result.repeat_window = count.try_into().unwrap_or(usize::MAX);
        }

        // A stage that is not listed runs only if the caller changed its setting.
        for stage in Stage::ALL {
            if stages.contains(&stage) {
                continue;
            }
            stages.insert(if stage == Stage::Penalties { 0 } else { stages.len() }, stage);
            match stage {
                Stage::Penalties => result.repeat_penalty = self.repeat_penalty,
                Stage::Xtc => result.xtc_probability = self.xtc_probability,
                Stage::TopK if self.top_k == default.top_k => result.top_k = 0,
                Stage::TopP if self.top_p == default.top_p => result.top_p = 1.0,
                Stage::MinP if self.min_p == default.min_p => result.min_p = 0.0,
                Stage::Temperature if self.temperature == default.temperature => {
                    result.temperature = 1.0;
                }
                _ => {}
            }
        }
        Ok(Self { stages: Some(stages), ..result })
    }

    /// The stages that change anything, in their order.
    pub(super) fn active_stages(&self) -> Vec<Stage> {
        let is_active = |stage: &Stage| match stage {
            Stage::Penalties => self.repeat_penalty != 1.0,
            Stage::TopK => self.top_k > 0,
            Stage::TopP => self.top_p < 1.0,
            Stage::MinP => self.min_p > 0.0,
            Stage::Xtc => self.xtc_probability > 0.0,
            Stage::Temperature => self.temperature != 1.0,
        };
        self.stages.as_deref().unwrap_or(&Stage::ALL).iter().copied().filter(is_active).collect()
    }
}

type Field = fn(&mut Sampling) -> &mut f32;

/// Each setting that is a real number, with its key, its name in errors and its range.
const NUMBERS: [(Field, &str, &str, Range); 8] = [
    (|it| &mut it.repeat_penalty, "penalty_repeat", "the repetition penalty", POSITIVE),
    (|it| &mut it.top_p, "top_p", "top-p", SHARE),
    (|it| &mut it.min_p, "min_p", "min-p", SHARE),
    (|it| &mut it.xtc_probability, "xtc_probability", "XTC's probability", SHARE),
    (|it| &mut it.xtc_threshold, "xtc_threshold", "XTC's threshold", SHARE),
    (|it| &mut it.temperature, "temp", "the temperature", NOT_NEGATIVE),
    (|it| &mut it.mirostat_tau, "mirostat_tau", "Mirostat's tau", NOT_NEGATIVE),
    (|it| &mut it.mirostat_eta, "mirostat_eta", "Mirostat's eta", NOT_NEGATIVE),
];

/// The values that a setting can have.
struct Range {
    values: RangeInclusive<f32>,
    words: &'static str,
    /// Whether llama.cpp takes a value outside the range as the nearer end.
    saturates: bool,
}

const SHARE: Range = Range { values: 0.0..=1.0, words: "from 0 to 1", saturates: true };
const NOT_NEGATIVE: Range = Range { values: 0.0..=f32::MAX, words: "0 or more", saturates: true };
const POSITIVE: Range =
    Range { values: f32::MIN_POSITIVE..=f32::MAX, words: "above 0", saturates: false };

fn out_of_range(name: &str, value: impl std::fmt::Display, wanted: &str) -> Error {
    Error::Invalid(format!("{name} is {value}, but must be {wanted}"))
}

struct FileSettings<'a>(&'a Metadata);

impl FileSettings<'_> {
    fn key(name: &str) -> String {
        format!("general.sampling.{name}")
    }

    fn number(&self, name: &str, range: &Range) -> Result<Option<f32>> {
        let key = Self::key(name);
        let Some(value) = self.0.optional::<f32>(&key)? else { return Ok(None) };
        let nearest = value.clamp(*range.values.start(), *range.values.end());
        if nearest == value || range.saturates && value.is_finite() {
            return Ok(Some(nearest));
        }
        Err(self.0.error(&key, format!("is {value}, but must be {}", range.words)))
    }

    fn integer(&self, name: &str) -> Result<Option<i64>> {
        self.0.optional(&Self::key(name))
    }

    fn mirostat(&self) -> Result<usize> {
        match self.integer("mirostat")?.unwrap_or(0) {
            version @ 0..=2 => Ok(version as usize),
            other => {
                let complaint = format!("is {other}, but must be 0, 1 or 2");
                Err(self.0.error(&Self::key("mirostat"), complaint))
            }
        }
    }

    fn stages(&self) -> Result<Vec<Stage>> {
        let key = Self::key("sequence");
        let Some(list) = self.0.optional::<&str>(&key)?.filter(|list| !list.is_empty()) else {
            return Ok(Stage::ALL.to_vec());
        };
        if list.split(';').count() > MAX_STAGES {
            return Err(self.0.error(&key, format!("names more than {MAX_STAGES} samplers")));
        }
        let counts =
            |name: &&str| !name.is_empty() && !IDLE_STAGES.contains(&normalized(name).as_str());
        let stages = list.split(';').filter(counts).map(str::parse).collect::<Result<_>>();
        stages.map_err(|error| self.0.error(&key, format!("cannot be followed: {error}")))
    }
}
