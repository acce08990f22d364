//! The programs that commands start: the user's own in the foreground, and daemons.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufRead, BufReader, ErrorKind, PipeWriter};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{ChildStdout, Command};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{Pid, Signal, getpgrp, kill_process};

use super::client::Signals;
use super::output::remark;
use crate::text::quote::quoted;

/// The statuses that a shell gives for a program that it cannot run, or cannot find.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Fails with the status to exit with if there is no such program, and logs the `consequence`.
pub fn check(program: &OsStr, consequence: &str) -> Result<(), u8> {
    let exists = match std::env::var_os("PATH") {
        _ if program.as_encoded_bytes().contains(&b'/') => Path::new(program).exists(),
        Some(path) => std::env::split_paths(&path).any(|folder| folder.join(program).exists()),
        // The C library then has a search path of its own.
        None => true,
    };
    if !exists {
        log::error!("cannot find {}, so {consequence}", quoted(&program.to_string_lossy()));
        return Err(NOT_FOUND);
    }
    Ok(())
}

/// `words` must not be empty.
pub fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    command
}

/// Passes signals on until the program ends, and returns its status as a shell would give it.
pub fn run(mut command: Command, signals: &Signals) -> u8 {
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            log::error!("cannot run {}: {error}", quoted(&command.get_program().to_string_lossy()));
            return if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
        }
    };
    loop {
        // A terminal sends its signals to the program too, and a second one might force it.
        let is_from_terminal =
            |it: &Signal| matches!(*it, Signal::INT | Signal::QUIT) && has_the_terminal();
        let signal = signals.take().and_then(Signal::from_named_raw);
        if let Some(signal) = signal.filter(|it| !is_from_terminal(it)) {
            let _ = kill_process(Pid::from_child(&child), signal);
        }
        match child.try_wait() {
            Ok(None) => std::thread::sleep(Duration::from_millis(50)),
            Ok(Some(end)) => {
                return end.code().or(end.signal().map(|n| 128 + n)).unwrap_or(1) as u8;
            }
            Err(_) => return 1,
        }
    }
}

fn has_the_terminal() -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|it| rustix::termios::tcgetpgrp(it) == Ok(getpgrp()))
}

/// A pipe for a daemon's log, and the thread that shows the wanted lines until the pipe is closed.
pub fn pass_on_log(is_wanted: fn(&str) -> bool) -> io::Result<(PipeWriter, JoinHandle<()>)> {
    let (log, writer) = io::pipe()?;
    let lines = BufReader::new(log).lines().map_while(Result::ok);
    let pass_on = move || lines.filter(|line| is_wanted(line)).for_each(|line| remark(&line));
    Ok((writer, crate::sys::spawn("log", pass_on)?))
}

/// Waits until a daemon says on its `output` that it serves. False if the daemon ends first.
pub fn await_ready(output: ChildStdout) -> bool {
    BufReader::new(output).lines().map_while(Result::ok).any(|line| line == "Ready.")
}
