//! The command line. Results go to stdout, and everything else to stderr.

mod bench;
mod console;
mod devices;
mod flags;
mod logits;
mod plan;
mod profile;
mod source;

use std::process::ExitCode;

use clap::Parser;

use console::Failure;

/// Runs GGUF language models and compute graphs on Vulkan.
#[derive(Parser)]
#[command(name = "vkgraph", version)]
enum Command {
    Logits(logits::Arguments),
    Bench(bench::Arguments),
    Plan(plan::Arguments),
    Profile(profile::Arguments),
    Devices(devices::Arguments),
}

fn main() -> ExitCode {
    console::show_warnings();
    let outcome = match Command::parse() {
        Command::Logits(arguments) => arguments.run(),
        Command::Bench(arguments) => arguments.run(),
        Command::Plan(arguments) => arguments.run(),
        Command::Profile(arguments) => arguments.run(),
        Command::Devices(arguments) => arguments.run(),
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
