//! Holds the process's real size to the budget.
//!
//! Accounts miss what the allocator keeps after a free, and what libraries use on our behalf. So
//! when the process outgrows its limit, freed pages go back to the system at once, and the cache
//! gives up whatever is still too much.

use std::time::Duration;

use super::Budget;

/// What the process may hold beyond the limit: stacks, sockets and tables of its libraries.
const ALLOWANCE: usize = 64 << 20;
/// A job allocates some tens of megabytes in this time.
const LOOK_EVERY: Duration = Duration::from_millis(40);

impl Budget {
    /// Starts a thread that runs until the process ends, where the system says how large a process is.
    pub fn hold_resident_size(&self) {
        // By default mimalloc returns only whole huge pages, which leaves a third of the memory in gaps.
        mimalloc::option_set(mimalloc::sys::mi_option_allow_thp, 1);
        let (budget, ceiling) = (self.clone(), self.limit() + ALLOWANCE);
        let hold = move || -> Option<()> {
            let mut withheld: usize = 0;
            loop {
                if resident_bytes()? > ceiling {
                    mimalloc::collect(true);
                }
                let resident = resident_bytes()?;
                // Taken at once, and given back slowly.
                withheld += resident.saturating_sub(ceiling);
                withheld = withheld.saturating_sub(ceiling.saturating_sub(resident) / 16).min(budget.limit());
                budget.withhold_from_cache(withheld);
                std::thread::sleep(LOOK_EVERY);
            }
        };
        std::thread::spawn(hold);
    }
}

/// Without the pages of the program's own file, which the system can drop.
pub fn resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(kibibytes.trim_end_matches("kB").trim().parse::<usize>().ok()? << 10)
}
