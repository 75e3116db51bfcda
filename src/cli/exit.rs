//! What a failed command says, and its exit code.

use std::error::Error;
use std::io;
use std::process::ExitCode;

use pennon_client::Error as ClientError;
use tonic::{Code, Status};

use super::output::{clear_progress, note};

const FAILED: u8 = 1;
const BAD_INPUT: u8 = 2;
const TRY_AGAIN: u8 = 3;
const DENIED: u8 = 4;

/// What is neither the input's fault nor passing. A client command's other errors are about its input.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Failure(pub String);

pub fn report(error: &anyhow::Error, is_client: bool) -> ExitCode {
    clear_progress();
    note(format!("error: {}", describe(error)));
    let code = error.chain().find_map(code).filter(|_| is_client);
    match code {
        Some(Code::Unavailable) if is_refused(error) => {
            note("Start one with `pennon serve`, or name another with --server or PENNON_SERVER.");
        }
        Some(Code::Unavailable) if root_kind(error) == Some(io::ErrorKind::InvalidData) => {
            note("Check that the node uses TLS, and that --tls-ca names the authority that signed its certificate.");
        }
        Some(Code::Unavailable) if error.chain().filter_map(status).any(|status| status.source().is_some()) => {
            note("The node may have stopped. If it uses TLS, it needs --tls or --tls-ca.");
        }
        Some(Code::Unauthenticated) => note("Give an API key in PENNON_API_KEY, or with --api-key."),
        _ => {}
    }
    ExitCode::from(match code {
        Some(Code::InvalidArgument | Code::NotFound | Code::AlreadyExists | Code::OutOfRange) => BAD_INPUT,
        Some(Code::Unauthenticated | Code::PermissionDenied) => DENIED,
        Some(Code::Unavailable | Code::DeadlineExceeded | Code::Cancelled | Code::FailedPrecondition) => TRY_AGAIN,
        Some(_) => FAILED,
        None if is_client && !error.is::<Failure>() => BAD_INPUT,
        None if matches!(error.downcast_ref(), Some(crate::error::Error::Invalid(_))) => BAD_INPUT,
        None => FAILED,
    })
}

/// Whether nothing listens at the node's address.
pub fn is_refused(error: &anyhow::Error) -> bool {
    root_kind(error) == Some(io::ErrorKind::ConnectionRefused)
}

fn root_kind(error: &anyhow::Error) -> Option<io::ErrorKind> {
    error.root_cause().downcast_ref().map(io::Error::kind)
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
