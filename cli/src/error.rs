//! How a command ends.

use std::{fmt::Display, io, process::ExitCode};

use okdctl_proto::{config::FileError, names::InvalidName, tls};
use tonic::{Code, Status};

use crate::{
    inventory::InventoryError,
    render::{Line, Out},
};

pub type Result<T = Exit, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    Usage = 2,
    /// Before any change.
    Refused = 3,
    Interrupted = 130,
    ReaderGone = 141,
}

impl From<Exit> for ExitCode {
    fn from(exit: Exit) -> Self {
        Self::from(exit as u8)
    }
}

#[derive(Debug)]
pub struct Error {
    pub exit: Exit,
    pub message: String,
}

impl Error {
    pub fn usage(message: impl Display) -> Self {
        Self { exit: Exit::Usage, message: message.to_string() }
    }

    pub fn refused(message: impl Display) -> Self {
        Self { exit: Exit::Refused, message: message.to_string() }
    }

    pub fn failed(message: impl Display) -> Self {
        Self { exit: Exit::Failed, message: message.to_string() }
    }

    pub fn report(self) -> Exit {
        if self.exit != Exit::ReaderGone {
            // There is nowhere left to report that this failed too.
            let _ = Out::Stderr.print(&[Line::new().red("error: ").plain(&self.message)]);
        }
        self.exit
    }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let message = tls::describe(&status);
        match status.code() {
            Code::InvalidArgument => Self::usage(message),
            Code::NotFound
            | Code::FailedPrecondition
            | Code::ResourceExhausted
            | Code::PermissionDenied
            | Code::Unauthenticated => Self::refused(message),
            Code::Unimplemented => Self::refused("the controller does not know this call: update it"),
            Code::Internal | Code::Aborted => Self::failed(message),
            _ => Self::failed(format!("the connection to the controller failed: {message}")),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self {
            exit: if error.kind() == io::ErrorKind::BrokenPipe { Exit::ReaderGone } else { Exit::Failed },
            message: error.to_string(),
        }
    }
}

macro_rules! is_usage {
    ($($kind:ty),*) => {
        $(impl From<$kind> for Error {
            fn from(error: $kind) -> Self {
                Self::usage(error)
            }
        })*
    };
}

is_usage!(FileError, InvalidName, InventoryError);
