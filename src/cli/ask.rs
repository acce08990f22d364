//! Sending a request to a running daemon.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::args::Daemon;
use super::locate::control_socket;
use crate::daemon::control::{self, Request};
use crate::size::Size;

/// Makes a request. Progress goes to standard error: in place on a terminal, else by tenths.
pub fn ask<T: DeserializeOwned>(daemon: &Daemon, request: &Request) -> Result<T> {
    let terminal = std::io::stderr().is_terminal();
    let mut shown = None;
    let result = control::call(&control_socket(daemon.control.clone())?, request, |done, total| {
        let percent = (done * 100).checked_div(total).unwrap_or(100);
        if shown.replace(percent / 10) != Some(percent / 10) || terminal {
            let (start, end) = if terminal { ("\r\x1b[K", "") } else { ("", "\n") };
            let _ = write!(
                std::io::stderr(),
                "{start}{percent:3}%  {} of {}{end}",
                Size(done),
                Size(total)
            );
        }
    });
    if terminal && shown.is_some() {
        let _ = writeln!(std::io::stderr());
    }
    Ok(serde_json::from_value(result?)?)
}
