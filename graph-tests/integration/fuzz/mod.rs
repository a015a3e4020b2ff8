//! Seeded fuzzers that mutate valid files, field by field.
//!
//! Each runs a few cases, or for `VKGRAPH_FUZZ_SECONDS`. `VKGRAPH_FUZZ_SEED` is the first case's
//! number.

pub mod draft;
mod graph;
mod model;
#[cfg(feature = "onnx")]
mod onnx;
pub mod readers;
#[cfg(feature = "tokenizer")]
mod template;
#[cfg(feature = "tokenizer")]
mod tokenizer;

use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, thread};

use vkgraph::{Error, Result};

use crate::process::{capped, timed};

/// Gives `case` random numbers and a path for its file. It must be quick, and may fail only with
/// a short, printable error that blames the input.
pub fn fuzz(quick_cases: u64, case: impl Fn(&mut Random, &Path) -> Result<()>) {
    const HANG: Duration = Duration::from_secs(10);
    capped(|| {
        let number = |name| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
        let (seconds, first) = (number("VKGRAPH_FUZZ_SECONDS"), number("VKGRAPH_FUZZ_SEED"));
        let name = thread::current().name().unwrap().to_owned();
        let mut folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        folder.disable_cleanup(true);
        let path = folder.path().join("input");
        eprintln!("{name}: after a failure, the input stays in {}", path.display());

        let (start, mut cases, mut accepted) = (Instant::now(), 0, 0);
        let mut times = [Duration::ZERO; 2];
        while seconds.map_or(cases < quick_cases, |seconds| start.elapsed().as_secs() < seconds) {
            let seed = first.unwrap_or(0) + cases;
            let run = AssertUnwindSafe(|| case(&mut Random(seed), &path));
            let (result, time) = timed(|| panic::catch_unwind(run));
            assert!(time < HANG, "case {seed} took {time:?}");
            match result.unwrap_or_else(|_| panic!("case {seed} panicked")) {
                Ok(()) => accepted += 1,
                Err(error) => assert!(is_proper(&error), "case {seed}: {error:?}"),
            }
            (cases, times) = (cases + 1, [times[0] + time, times[1].max(time)]);
        }
        folder.disable_cleanup(false);
        let [total, longest] = times;
        eprintln!(
            "{name}: {cases} cases in {total:?}, {accepted} accepted, the longest {longest:?}"
        );
        assert!(0 < accepted && accepted < cases, "the mutations are too harsh or too mild");
    });
}

fn is_proper(error: &Error) -> bool {
    let message = error.to_string();
    !matches!(error, Error::Internal(_) | Error::Shader { .. })
        && !message.contains("panicked")
        && !message.contains(char::is_control)
        && message.len() < 16 << 10
}

/// SplitMix64.
pub struct Random(u64);

impl Random {
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let z = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ z >> 31
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.bits() % end.max(1) as u64) as usize
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    /// A number that is small, or close to `old` or to a power of two.
    pub fn near(&mut self, old: u64) -> u64 {
        let centre = match self.below(6) {
            0 => return self.below(14) as u64,
            1 => return self.pick(&[old / 2, old.wrapping_mul(2), old.swap_bytes()]),
            2 => old,
            3 => 1 << self.below(24),
            4 => 1 << self.below(64),
            _ => self.pick(&[0, 1 << 31, 1 << 32, 1 << 63]),
        };
        centre.wrapping_add_signed(self.pick(&[-1, 0, 0, 1]))
    }

    /// Text of the kinds that break parsers, terminals and paths.
    pub fn text(&mut self) -> String {
        let parts = "a|A|7| |  |\n|\r\n|\0|\x1b[2J|\"|'s|\\|../|é|e\u{301}|世|🫠|▁|Ġ|##|\u{202e}|\
                     \u{10FFFD}|<s>|</s>|<0x41>|<0x|[UNK]|<think>|<|>|blk.0.";
        let parts: Vec<_> = parts.split('|').chain(["<|im_end|>", "<|", "|>"]).collect();
        let text: String = (0..self.below(6)).map(|_| self.pick(&parts)).collect();
        text.repeat(if self.one_in(20) { self.below(1000) } else { 1 })
    }

    /// Changes, inserts or removes a few bytes, or cuts off the end.
    pub fn damage(&mut self, bytes: &mut Vec<u8>) {
        let at = self.below(bytes.len());
        let range = at..bytes.len().min(at + self.below(9));
        match self.below(4) {
            0 => bytes.truncate(at),
            1 => drop(bytes.splice(range, self.text().into_bytes())),
            _ => bytes[range].iter_mut().for_each(|byte| *byte ^= 1 << self.below(8)),
        }
    }
}
