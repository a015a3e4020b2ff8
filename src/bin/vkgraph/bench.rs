//! `vkgraph bench`

use std::fmt;
use std::time::Instant;

use serde::Serialize;
use vkgraph::Result;
use vkgraph::llm::{Logits, Session};

use crate::console::{Failure, Outcome, print_line};
use crate::flags::{DeviceFlags, SessionFlags, at_least_one, place};
use crate::random_text::RandomText;
use crate::source::Source;

/// Measures tokens per second, with llama-bench's tests
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    source: Source,
    /// Prompt lengths to time; 0 for none
    #[arg(short = 'p', long, value_name = "N,..", value_delimiter = ',', default_value = "512")]
    n_prompt: Vec<usize>,
    /// Numbers of tokens to generate; 0 for none
    #[arg(short = 'n', long, value_name = "N,..", value_delimiter = ',', default_value = "128")]
    n_gen: Vec<usize>,
    /// Also times a prompt and the generation after it together
    #[arg(long, value_name = "PROMPT,GEN", value_parser = pair)]
    pg: Vec<(usize, usize)>,
    /// Tokens in the cache before each test
    #[arg(short = 'd', long, value_name = "N,..", value_delimiter = ',', default_value = "0")]
    n_depth: Vec<usize>,
    /// Sequences that share each step; rates are their sum
    #[arg(short, long, value_name = "N,..", value_delimiter = ',', default_value = "1",
        value_parser = at_least_one())]
    sequences: Vec<usize>,
    /// Timed runs of each test
    #[arg(short, long, value_name = "N", default_value_t = 5, value_parser = at_least_one())]
    repetitions: usize,
    /// The form of the results
    #[arg(short, long, default_value = "md")]
    output: Format,
    #[command(flatten)]
    session: SessionFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Md,
    Json,
}

impl Arguments {
    pub fn run(self) -> Outcome {
        let tests = self.tests();
        if tests.is_empty() {
            return Err(Failure::Usage("there is no test to run: give -p or -n above 0".into()));
        }
        let (model, device) = (self.source.open()?, self.device.open()?);
        let (mut loaded, mut measurements) = (None::<Session>, Vec::new());
        for test in tests {
            let mut options = self.session.options(Some(test.context()));
            options.sequences = test.n_sequences;
            let session = match loaded.take() {
                Some(session) => session.reconfigure(&options)?,
                None => place(&model, &device, &options)?.load()?,
            };
            let measured = test.measure(loaded.insert(session), self.repetitions)?;
            if self.output == Format::Md {
                if measurements.is_empty() {
                    print_line(format_args!("| {:26} | {:>22} |", "test", "tokens/s"))?;
                    print_line(format_args!("|{:-<28}|{:->24}|", "", ":"))?;
                }
                let rate = format!("{:.2} ± {:.2}", measured.avg_ts, measured.stddev_ts);
                print_line(format_args!("| {test:26} | {rate:>22} |"))?;
            }
            measurements.push(measured);
        }
        match self.output {
            Format::Md => Ok(()),
            Format::Json => print_line(format_args!("{:#}", serde_json::json!(measurements))),
        }
    }

    fn tests(&self) -> Vec<Test> {
        let prompts = self.n_prompt.iter().map(|&prompt| (prompt, 0));
        let generations = self.n_gen.iter().map(|&generated| (0, generated));
        let work = prompts.chain(generations).chain(self.pg.iter().copied());
        let mut tests = Vec::new();
        for &n_sequences in &self.sequences {
            for &n_depth in &self.n_depth {
                let test = |(n_prompt, n_gen)| Test { n_prompt, n_gen, n_depth, n_sequences };
                tests.extend(work.clone().filter(|&work| work != (0, 0)).map(test));
            }
        }
        tests
    }
}

/// What is timed, in each of `n_sequences` sequences that already hold `n_depth` tokens: taking
/// in a prompt, and then generating.
#[derive(Clone, Copy, Debug, Serialize)]
struct Test {
    /// Tokens that are fed at once, for the last one's logits.
    n_prompt: usize,
    /// Tokens that are fed one by one, each waiting for its logits.
    n_gen: usize,
    n_depth: usize,
    n_sequences: usize,
}

/// A test's rates, in tokens per second over all sequences.
#[derive(Clone, Debug, Serialize)]
struct Measurement {
    #[serde(flatten)]
    test: Test,
    avg_ts: f64,
    stddev_ts: f64,
    samples_ts: Vec<f64>,
}

impl Test {
    /// The tokens in each sequence at the end.
    fn context(&self) -> usize {
        self.n_depth.saturating_add(self.n_prompt).saturating_add(self.n_gen)
    }

    /// Fills an empty session to the test's depth, warms up, and times the repeats.
    fn measure(&self, session: &mut Session, repeats: usize) -> Result<Measurement> {
        let mut text = RandomText::new(session, self.n_sequences);
        text.feed(session, self.n_depth, Logits::None)?;
        // This compiles the programs, and waits until the cache is filled.
        Self { n_gen: self.n_gen.min(1), ..*self }.run(session, &mut text)?;

        let tokens = ((self.n_prompt + self.n_gen) * self.n_sequences) as f64;
        let samples_ts = (0..repeats).map(|_| Ok(tokens / self.run(session, &mut text)?));
        let samples_ts = samples_ts.collect::<Result<Vec<_>>>()?;
        let avg_ts = samples_ts.iter().sum::<f64>() / repeats as f64;
        let squares: f64 = samples_ts.iter().map(|sample| (sample - avg_ts).powi(2)).sum();
        let stddev_ts = (squares / (repeats.max(2) - 1) as f64).sqrt();
        Ok(Measurement { test: *self, avg_ts, stddev_ts, samples_ts })
    }

    /// Returns the seconds that it took.
    fn run(&self, session: &mut Session, text: &mut RandomText) -> Result<f64> {
        (0..self.n_sequences).try_for_each(|sequence| session.truncate(sequence, self.n_depth))?;
        let start = Instant::now();
        text.feed(session, self.n_prompt, Logits::Last)?;
        (0..self.n_gen).try_for_each(|_| text.feed(session, 1, Logits::Last))?;
        Ok(start.elapsed().as_secs_f64())
    }
}

impl fmt::Display for Test {
    /// llama-bench's name for it, such as `tg128 @ d8192`.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut name = match (self.n_prompt, self.n_gen) {
            (prompt, 0) => format!("pp{prompt}"),
            (0, generated) => format!("tg{generated}"),
            (prompt, generated) => format!("pp{prompt}+tg{generated}"),
        };
        if self.n_depth > 0 {
            name += &format!(" @ d{}", self.n_depth);
        }
        if self.n_sequences > 1 {
            name += &format!(" x {}", self.n_sequences);
        }
        f.pad(&name)
    }
}

fn pair(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers = text.split_once(',').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
    numbers.ok_or("expected two numbers, such as 512,128")
}
