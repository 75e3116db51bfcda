//! Keeps the fuzz targets working: a seed that is refused would take the fuzzer nowhere.

#[path = "../fuzz/targets/mod.rs"]
mod targets;

#[test]
fn every_fuzz_target_accepts_its_seeds() {
    for target in &targets::TARGETS {
        let seeds = (target.seeds)();
        assert!(!seeds.is_empty(), "{}", target.name);
        for (number, seed) in seeds.iter().enumerate() {
            assert!((target.run)(seed), "{} refuses seed {number}", target.name);
        }
    }
}
