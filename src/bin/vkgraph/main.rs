//! The command line. Results go to stdout, and everything else to stderr.

mod bench;
mod console;
mod convert;
mod devices;
mod embed;
mod engine;
mod exec;
mod flags;
mod images;
mod inspect;
mod logits;
mod onnx;
mod perplexity;
mod plan;
mod profile;
mod random_text;
mod report;
mod run;
mod sampling;
mod serve;
mod signals;
mod source;
mod template;
mod text;
mod tokenize;
mod tune;

use std::process::ExitCode;

use clap::Parser;

use console::Failure;

/// Runs GGUF language models, ONNX models and compute graphs on Vulkan.
#[derive(Parser)]
#[command(name = "vkgraph", version)]
enum Command {
    Run(Box<run::Arguments>),
    Serve(Box<serve::Arguments>),
    Embed(embed::Arguments),
    Perplexity(perplexity::Arguments),
    Logits(logits::Arguments),
    Tokenize(tokenize::Arguments),
    Inspect(inspect::Arguments),
    Convert(convert::Arguments),
    Exec(exec::Arguments),
    Bench(bench::Arguments),
    Plan(plan::Arguments),
    Profile(profile::Arguments),
    Tune(tune::Arguments),
    Devices(devices::Arguments),
}

fn main() -> ExitCode {
    console::show_warnings();
    #[cfg(unix)]
    signals::clean_up_before_exit();
    let outcome = match Command::parse() {
        Command::Run(arguments) => arguments.run(),
        Command::Serve(arguments) => arguments.run(),
        Command::Embed(arguments) => arguments.run(),
        Command::Perplexity(arguments) => arguments.run(),
        Command::Logits(arguments) => arguments.run(),
        Command::Tokenize(arguments) => arguments.run(),
        Command::Inspect(arguments) => arguments.run(),
        Command::Convert(arguments) => arguments.run(),
        Command::Exec(arguments) => arguments.run(),
        Command::Bench(arguments) => arguments.run(),
        Command::Plan(arguments) => arguments.run(),
        Command::Profile(arguments) => arguments.run(),
        Command::Tune(arguments) => arguments.run(),
        Command::Devices(arguments) => arguments.run(),
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
