//! Asking before something is destroyed.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};

use super::exit::Failure;
use super::output::printable;

#[derive(clap::Args, Clone, Copy)]
pub struct Confirm {
    /// Do not ask first
    #[arg(long, short)]
    pub yes: bool,
}

impl Confirm {
    /// Fails unless the answer is yes. A script has nobody to ask, so it must have said so beforehand.
    pub fn ask(self, question: &str) -> Result<()> {
        if self.yes {
            return Ok(());
        }
        ensure!(
            io::stdin().is_terminal(),
            "nothing was done: add --yes, since there is no terminal to ask: {question}"
        );
        write!(io::stderr(), "{} [y/N] ", printable(question))?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), Failure("nothing was done".into()));
        Ok(())
    }
}
