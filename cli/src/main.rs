use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use okdctl::commands::Arguments;

fn main() -> ExitCode {
    okdctl_proto::tls::install_crypto_provider();
    clap_complete::CompleteEnv::with_factory(Arguments::command).complete();
    okdctl::commands::block_on(Arguments::parse().run()).unwrap_or_else(okdctl::error::Error::report).into()
}
