//! `vkgraph bench`

use vkgraph::llm::Session;
use vkgraph::tools::bench::Test;

use crate::console::{Failure, Outcome, print_line};
use crate::flags::{DeviceFlags, SessionFlags, at_least_one, place};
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

fn pair(text: &str) -> Result<(usize, usize), &'static str> {
    let numbers = text.split_once(',').and_then(|(a, b)| a.parse().ok().zip(b.parse().ok()));
    numbers.ok_or("expected two numbers, such as 512,128")
}
