//! Switches that let tests force rare paths. Without the `test-hooks` feature all are off.

/// Whether the comma-separated variable `VRAM_TEST` names this switch. Not for hot paths.
pub fn on(name: &str) -> bool {
    cfg!(feature = "test-hooks")
        && std::env::var("VRAM_TEST").is_ok_and(|list| list.split(',').any(|item| item == name))
}
