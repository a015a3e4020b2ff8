// Elementwise work in which neighbouring threads take neighbouring elements. Loads that cannot be
// wide then touch the fewest cache lines.

@requires const EACH: u32;
@requires alias Args;
@requires fn fetch_args(index: u32) -> Args;
@requires fn finish(args: Args);

@varying override COUNT: u32;

// Where an expression that writes several tensors stores its earlier results.
var<private> element: u32;

fn run(group: u32) {
    let first = group * EACH * THREADS + thread;
    var args: array<Args, EACH>;
    @unroll for (var i = 0u; i < EACH; i++) {
        args[i] = fetch_args(min(first + i * THREADS, COUNT - 1u));
    }
    @unroll for (var i = 0u; i < EACH; i++) {
        element = first + i * THREADS;
        if element < COUNT {
            finish(args[i]);
        }
    }
}
