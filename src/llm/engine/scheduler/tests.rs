use std::collections::HashMap;

use proptest::prelude::*;

use super::*;

const RULES: Rules = Rules {
    parallel: 4,
    batch: 100,
    pages: Some(6),
    window: None,
    snapshots: 0,
    short_rope_context: Some(150),
    context: 6 * PAGE,
    avoids_padding: true,
    has_grid: false,
    sees_whole_images: false,
    max_drafts: 0,
    drafting_batch: 0,
};

/// The job is the length at which it ends, and whether it has.
type Job = (usize, bool);

fn add(scheduler: &mut Scheduler<Job>, tokens: Vec<u32>, tenant: u64, more: usize) {
    let end = tokens.len() + more;
    scheduler.waiting.push_back(Sequence::new(tokens, Output::Logits, tenant, (end, false)));
}

/// Every answer is zeros. Of the drafts, which are 2 where they are wrong, 0 to 4 are right.
fn finish(scheduler: &mut Scheduler<Job>, step: &Step) -> Vec<StateCopy> {
    for chunk in step.chunks.iter().filter(|chunk| chunk.rows > 0) {
        let Sequence { tokens, drafts, job, .. } = &mut scheduler.running[chunk.index];
        let accepted =
            drafts.tokens[..chunk.drafts].iter().take_while(|&&token| token == 0).count();
        tokens.resize((tokens.len() + 1 + accepted).min(job.0), 0);
        job.1 = tokens.len() == job.0;
    }
    let (copies, rules) = (scheduler.advance(step).concat(), scheduler.rules());
    for chunk in step.chunks.iter().filter(|chunk| chunk.rows > 0) {
        let sequence = &mut scheduler.running[chunk.index];
        let drafts =
            (0..sequence.room_for_drafts(&rules)).map(|at| at >= sequence.tokens.len() % 5);
        sequence.drafts.tokens = drafts.map(|is_wrong| 2 * u32::from(is_wrong)).collect();
    }
    scheduler.remove(|job| job.1);
    copies
}

/// Runs a prompt alone, and gives the number of tokens that it computed.
fn cost(scheduler: &mut Scheduler<Job>, token: u32) -> usize {
    add(scheduler, vec![token; 2 * PAGE + 1], 0, 1);
    let step = || scheduler.plan().inspect(|step| drop(finish(scheduler, step)));
    std::iter::from_fn(step).map(|step| step.slots.len()).sum()
}

#[test]
fn the_least_recently_used_text_is_evicted_from_its_end() {
    let mut scheduler = Scheduler::new(RULES);
    assert_eq!(
        [1, 2, 1, 3, 1, 2].map(|text| cost(&mut scheduler, text)),
        [129, 129, 1, 129, 1, 65]
    );
}

#[test]
fn decoding_goes_on_beside_a_long_prompt() {
    let mut scheduler = Scheduler::new(RULES);
    add(&mut scheduler, vec![1; 10], 0, 50);
    add(&mut scheduler, vec![2; 300], 0, 1);
    for expected in [[10, 90], [1, 99], [1, 99], [1, 12]] {
        let step = scheduler.plan().unwrap();
        assert_eq!(step.chunks.iter().map(|chunk| chunk.len).collect::<Vec<_>>(), expected);
        finish(&mut scheduler, &step);
    }
}

#[test]
fn a_window_keeps_the_pages_at_which_the_next_turn_starts() {
    let window = Some((100, 2 * window_pages_of_one(100, RULES.batch)));
    let rules =
        Rules { pages: Some(100), window, short_rope_context: None, context: 100 * PAGE, ..RULES };
    let mut scheduler = Scheduler::new(rules);
    let mut cost = |prompt: Vec<u32>, more| {
        add(&mut scheduler, prompt, 0, more);
        let step = || scheduler.plan().inspect(|step| drop(finish(&mut scheduler, step)));
        std::iter::from_fn(step).map(|step| step.slots.len()).sum::<usize>()
    };
    let text = |parts: &[(u32, usize)]| parts.iter().flat_map(|&(id, len)| vec![id; len]).collect();
    assert_eq!(cost(text(&[(1, 20 * PAGE + 5)]), 30 * PAGE), 50 * PAGE + 4);
    // The first keeps the answer. The second drops it, as templates drop reasoning.
    assert_eq!(cost(text(&[(1, 20 * PAGE + 5), (0, 30 * PAGE), (2, 5)]), 1), 10);
    assert_eq!(cost(text(&[(1, 20 * PAGE + 5), (2, 5)]), 1), 10);
    assert_eq!(cost(text(&[(1, 10 * PAGE), (2, 5)]), 1), 10 * PAGE + 5);
}

proptest! {
    /// Each cell and state of a mock cache holds all that a real one would depend on.
    #[test]
    fn every_token_sees_its_own_text_and_every_request_ends(
        requests in prop::collection::vec((1..250_usize, 0..250_usize, 1..130_usize, 0..2_u64), 1..10),
        parallel in 1..6_usize,
        batch in 3..300_usize,
        snapshots in 0..4_usize,
        window in prop::option::of(1..200_usize),
        max_drafts in 0..5_usize,
        confined_at in 0..200_usize,
    ) {
        let window = window.map(|len| (len, window_pages_of_one(len, batch).min(6)));
        let drafting_batch = batch.min(16);
        let rules = Rules { parallel, batch, snapshots, window, max_drafts, drafting_batch, ..RULES };
        let (mut scheduler, mut cells) = (Scheduler::new(rules), HashMap::new());
        let (mut states, mut window_cells, mut steps) = (HashMap::new(), HashMap::new(), 0);
        for (len, fork, more, tenant) in requests {
            add(&mut scheduler, (0..len).map(|at| u32::from(at == fork)).collect(), tenant, more);
        }
        while let Some(step) = scheduler.plan() {
            steps += 1;
            if steps == confined_at {
                scheduler.confine(3);
                cells.retain(|cell, _| *cell < 3 * PAGE);
                window_cells.retain(|cell, _| *cell < 3 * PAGE);
                continue;
            }
            prop_assert!((1..=batch).contains(&step.slots.len()));
            let owners = step.chunks.iter().flat_map(|chunk| vec![chunk.index; chunk.len]);
            let slots: Vec<_> = step.slots.iter().zip(owners).collect();
            let content = |index: usize, position: usize| {
                let sequence @ Sequence { tokens, tenant, .. } = &scheduler.running[index];
                let fork = tokens.iter().position(|&token| token == 1).filter(|&at| at <= position);
                let has_long_rope = rules.has_long_rope(tokens.len().max(position + 1));
                (position, sequence.token(position), fork, *tenant, has_long_rope)
            };
            for copy in step.restores.iter().chain(step.backups.iter()) {
                states.insert(copy.to, states[&copy.from]);
            }
            for &(slot, index) in &slots {
                let (seat, position) = (slot.sequence as usize, slot.position as usize);
                let earlier = states.insert(seat, content(index, position));
                if snapshots > 0 && position > 0 {
                    prop_assert_eq!(earlier, Some(content(index, position - 1)));
                }
                cells.insert(slot.cell as usize, content(index, position));
            }
            for (&cell, &(slot, index)) in step.window_cells.iter().zip(&slots) {
                window_cells.insert(cell as usize, content(index, slot.position as usize));
            }
            for run in slots.chunk_by(|a, b| a.0.sequence == b.0.sequence) {
                let (slot, index) = run[run.len() - 1];
                prop_assert!(index == run[0].1 && (slot.sequence as usize) < parallel);
                prop_assert_eq!(slot.sees[1] - slot.sees[0], slot.position + 1);
                for (position, at) in (slot.sees[0] as usize..slot.sees[1] as usize).enumerate() {
                    let cell = step.table[at / PAGE] as usize * PAGE + at % PAGE;
                    prop_assert_eq!(cells[&cell], content(index, position));
                    if window.is_some_and(|(len, _)| position + len > run[0].0.position as usize) {
                        let cell = step.window_table[at / PAGE] as usize * PAGE + at % PAGE;
                        prop_assert_eq!(window_cells[&cell], content(index, position));
                    }
                }
            }
            for copy in finish(&mut scheduler, &step) {
                states.insert(copy.to, states[&copy.from]);
            }
        }
        prop_assert!(scheduler.is_idle() && scheduler.held_pages() + scheduler.cache.window_pool.held() == 0);
    }
}
