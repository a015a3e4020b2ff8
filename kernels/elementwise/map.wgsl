// Elementwise work and copies. The generated epilogue does it all: each thread names four elements.

@requires fn emit_quad(row: u32, column: u32);

fn run(group: u32) {
    emit_quad(0u, (group * THREADS + thread) * 4u);
}
