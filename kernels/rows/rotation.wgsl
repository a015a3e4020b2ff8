// Which elements of a head rope rotates together, and by which angle.

@requires fn cosines, sines(index: u32) -> f32;

override PAIRS: u32;
override ADJACENT: bool; // pairs are neighbours, not PAIRS apart
override HEAD_NORM: bool;
override HEAD_EPS: f32;

// An element becomes `own × cosine + partner × sine`.
struct Turn {
    partner: u32,
    cosine: f32,
    sine: f32,
}

fn turn_of(head: u32, column: u32) -> Turn {
    if column >= 2u * PAIRS {
        return Turn(column, 1.0, 0.0);
    }
    let is_first = select(column < PAIRS, column % 2u == 0u, ADJACENT);
    let distance = select(PAIRS, 1u, ADJACENT);
    let angle = head * PAIRS + select(column % PAIRS, column / 2u, ADJACENT);
    return Turn(
        select(column - distance, column + distance, is_first),
        cosines(angle),
        select(sines(angle), -sines(angle), is_first),
    );
}

fn turned(turn: Turn, column: u32, own: f32, partner: f32) -> f32 {
    return select(own, own * turn.cosine + partner * turn.sine, column < 2u * PAIRS);
}
