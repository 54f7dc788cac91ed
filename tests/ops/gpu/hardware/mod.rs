//! What only a real GPU can check.

mod exponentials;
mod large_shapes;
mod periodic;
#[allow(dead_code)] // The tests only need it to keep its memory.
#[path = "../../../../benches/gpu/pool.rs"]
mod pool;
