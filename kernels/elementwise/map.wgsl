// Elementwise work and copies. The generated epilogue does it all: each thread names four elements.

fn run(group: u32) {
    emit_quad(0u, (group * THREADS + thread) * 4u);
}
