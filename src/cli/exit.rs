//! What a failed command says, and its exit code.

use std::error::Error;
use std::process::ExitCode;

use pennon_client::Error as ClientError;
use tonic::{Code, Status};

use super::output::note;

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const TRY_AGAIN: u8 = 3;

/// What is neither the input's fault nor passing. A client command's other errors are about its input.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(pub String);

pub fn report(error: &anyhow::Error, is_client: bool) -> ExitCode {
    note(format!("error: {}", describe(error)));
    if is_client && matches!(error.downcast_ref(), Some(ClientError::Connect { .. })) {
        note("Start one with `pennon serve`, or name another with --server or PENNON_SERVER.");
    }
    ExitCode::from(match error.chain().find_map(code).filter(|_| is_client) {
        Some(Code::InvalidArgument | Code::NotFound | Code::AlreadyExists | Code::OutOfRange) => BAD_INPUT,
        Some(Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::FailedPrecondition) => TRY_AGAIN,
        Some(_) => FAILED,
        None if is_client && !error.is::<Failure>() => BAD_INPUT,
        None if matches!(error.downcast_ref(), Some(crate::error::Error::Invalid(_))) => BAD_INPUT,
        None => FAILED,
    })
}

fn status<'a>(cause: &'a (dyn Error + 'static)) -> Option<&'a Status> {
    if let Some(ClientError::Status(status)) = cause.downcast_ref() { Some(status) } else { cause.downcast_ref() }
}

fn code(cause: &(dyn Error + 'static)) -> Option<Code> {
    status(cause).map(pennon_client::code_of).or_else(|| cause.downcast_ref().map(ClientError::code))
}

/// The causes, outermost first, without the layers of the transport.
pub fn describe(error: &anyhow::Error) -> String {
    let mut causes: Vec<String> = Vec::new();
    for cause in error.chain() {
        let text = match status(cause) {
            Some(status) => match std::iter::successors(status.source(), |&cause| cause.source()).last() {
                Some(root) => format!("the connection to the node broke: {root}"),
                None => status.message().to_owned(),
            },
            None if code(cause).is_some() && cause.source().is_some() => format!("{cause}: {}", error.root_cause()),
            None => cause.to_string(),
        };
        // Some errors repeat their cause in their own text.
        if !causes.last().is_some_and(|last| last.ends_with(&text)) {
            causes.push(text);
        }
        if code(cause).is_some() {
            break;
        }
    }
    causes.join(": ")
}
