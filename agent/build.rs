//! Keeps an idle agent small: see `rare-code.ld`.

fn main() {
    println!("cargo::rerun-if-changed=rare-code.ld");
    if std::env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        println!(
            "cargo::rustc-link-arg-bins=-T{}/rare-code.ld",
            std::env::var("CARGO_MANIFEST_DIR").unwrap_or_default()
        );
    }
}
