//! Where the GPU's time goes in one step of a model.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde_json::json;

use super::bench::RandomText;
use crate::error::Result;
use crate::files::write_atomically;
use crate::llm::{Logits, Session};
use crate::runtime::{DispatchTime, Profile};

/// Times a step of `tokens` tokens after `depth` others, and keeps the fastest of a few runs.
pub fn measure(session: &mut Session, tokens: usize, depth: usize) -> Result<Profile> {
    const RUNS: usize = 5;
    let mut text = RandomText::new(session, 1);
    text.feed(session, depth, Logits::None)?;
    text.feed(session, tokens, Logits::Last)?;
    let runs = (0..RUNS).map(|_| session.profile_last_step()).collect::<Result<Vec<_>>>()?;
    Ok(runs.into_iter().min_by_key(total_time).unwrap_or_default())
}

fn total_time(profile: &Profile) -> Duration {
    profile.dispatches.iter().map(|dispatch| dispatch.duration).sum()
}

/// Two tables, the costliest rows first: by kernel, and by what the dispatches compute.
pub fn report(profile: &Profile) -> String {
    let by_kernel = table(profile, "kernel", |dispatch| dispatch.kernel.clone());
    let by_work = table(profile, "dispatch", |one| format!("{}: {}", one.kernel, one.label));
    let (count, total) = (profile.dispatches.len(), micros(total_time(profile)));
    format!("{by_kernel}\n{by_work}\n{count} dispatches, {total:.1} µs with a barrier after each")
}

fn table(profile: &Profile, title: &str, group_of: impl Fn(&DispatchTime) -> String) -> String {
    let mut groups = BTreeMap::<String, Profile>::new();
    for dispatch in &profile.dispatches {
        groups.entry(group_of(dispatch)).or_default().dispatches.push(dispatch.clone());
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, group)| std::cmp::Reverse(total_time(group)));

    let mut text = format!(" share   total µs  count    each µs     GB/s  TFLOP/s  {title}\n");
    let whole = micros(total_time(profile));
    for (name, group) in groups {
        let (time, count) = (micros(total_time(&group)), group.dispatches.len());
        let per_micro = |amount: fn(&DispatchTime) -> f64| {
            group.dispatches.iter().map(amount).sum::<f64>() / time
        };
        text += &format!(
            "{:5.1}% {time:10.1} {count:6} {:10.1} {:8.1} {:8.2}  {name}\n",
            100.0 * time / whole,
            time / count as f64,
            per_micro(|dispatch| dispatch.bytes) / 1e3,
            per_micro(|dispatch| dispatch.flops) / 1e6,
        );
    }
    text
}

/// Writes a Chrome trace, which Perfetto opens.
pub fn write_trace(profile: &Profile, path: &Path) -> Result<()> {
    let event = |dispatch: &DispatchTime| {
        json!({
            "name": dispatch.kernel, "ph": "X", "pid": 0, "tid": 0,
            "ts": micros(dispatch.start), "dur": micros(dispatch.duration),
            "args": { "label": dispatch.label, "flops": dispatch.flops, "bytes": dispatch.bytes },
        })
    };
    let events: Vec<_> = profile.dispatches.iter().map(event).collect();
    write_atomically(path, json!({ "traceEvents": events }).to_string().as_bytes())
}

fn micros(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}
