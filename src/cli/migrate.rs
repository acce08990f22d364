//! The subcommands of a live migration: `mirror`, which runs the transport, and `receive`.
//!
//! Both only hand two descriptors to their daemon, and wait. A stream ends with either serving
//! process, so `mirror` then runs the transport again, and the daemons carry on where they were.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Child, Command, ExitCode, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::args::{Daemon, Mirror, Receive, Target};
use super::ask::{ask, check_no_other_daemon};
use super::output::say;
use super::progress::Progress;
use super::signals::Caught;
use crate::api::status::DiskStatus;
use crate::api::{Call, News, Request, Streamed};
use crate::mirror::Stage;
use crate::text::quote::quoted;

/// The status by which `receive` tells `mirror`, through the transport, to start it again. It is
/// `EX_TEMPFAIL` of sysexits.h.
const TRY_AGAIN: u8 = 75;
/// How many streams in a row may be cut short before they have copied for a while.
const MOST_TRIES: u32 = 10;
const A_WHILE: Duration = Duration::from_secs(10);
/// How long a transport whose pipes are closed may take to end by itself.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// False if the serving process has left before the stream's end.
fn stream(
    daemon: &Daemon,
    request: &Request,
    pipes: [BorrowedFd<'_>; 2],
    is_cancelled: &dyn Fn() -> bool,
    mut on_news: impl FnMut(News),
) -> Result<bool> {
    let call = Call { path: daemon.socket()?, request, files: &pipes, is_cancelled };
    match call.try_once(&mut on_news)? {
        Some(result) => Ok(serde_json::from_value::<Streamed>(result)?.finished),
        None => Ok(false),
    }
}

pub fn receive(
    Receive { wait, force, target: Target { daemon, disk } }: Receive,
) -> Result<ExitCode> {
    let input = std::io::stdin();
    let output = std::io::stdout();
    ensure!(
        !input.is_terminal() && !output.is_terminal(),
        "`receive` is started by `mirror`, and not on a terminal: \
         vhost-user-vram mirror -- ssh -T HOST vhost-user-vram receive"
    );
    check_no_other_daemon(&daemon, disk.as_deref()).context("at the destination")?;
    let request = Request::Receive { disk, wait, force };
    let outcome = stream(&daemon, &request, [input.as_fd(), output.as_fd()], &|| false, |_| ());
    // The transport shows our errors among those of `mirror`.
    if outcome.context("at the destination")? {
        return Ok(ExitCode::SUCCESS);
    }
    log::warn!("the destination's serving process has been replaced, so the stream has ended");
    Ok(TRY_AGAIN.into())
}

/// The command that carries the stream.
struct Transport(Child);

impl Transport {
    fn start(words: &[OsString]) -> Result<Self> {
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let cannot = || format!("cannot run {}", quoted(&words[0].to_string_lossy()));
        Ok(Self(command.spawn().with_context(cannot)?))
    }

    /// What comes from it, and what goes to it.
    fn pipes(&self) -> Result<[BorrowedFd<'_>; 2]> {
        let pipes = self.0.stdout.as_ref().zip(self.0.stdin.as_ref());
        let (from, to) = pipes.context("the transport has no pipes")?;
        Ok([from.as_fd(), to.as_fd()])
    }

    /// Its status, unless it had to be killed.
    fn end(mut self) -> Option<ExitStatus> {
        self.0.stdin = None;
        self.0.stdout = None;
        let began = Instant::now();
        while began.elapsed() < LAST_WORDS {
            if let Ok(Some(status)) = self.0.try_wait() {
                return Some(status);
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        let _ = self.0.kill();
        let _ = self.0.wait();
        None
    }
}

fn describe(stage: Stage) -> Option<&'static str> {
    match stage {
        Stage::InStep => Some("In step: migrate the guest now. This ends when the guest has left."),
        Stage::CatchingUp => Some("Catching up. Writes are slowed if they outrun the link."),
        Stage::Stalled => Some("The pipe has stalled. The guest runs on: do not migrate it now."),
        _ => None,
    }
}

/// Runs the transport once. False if a serving process has cut the stream short.
fn mirror_once(
    options: &Mirror,
    request: &Request,
    is_cancelled: &dyn Fn() -> bool,
) -> Result<bool> {
    let transport = Transport::start(&options.command)?;
    let mut progress = None;
    let on_news = |news| match news {
        News::Progress { done, total } => {
            progress.get_or_insert_with(Progress::new).show(done, total);
        }
        News::Stage(stage) => {
            if let Some(text) = describe(stage) {
                // This ends the line of the bar.
                progress = None;
                say(text);
            }
        }
    };
    let outcome =
        stream(&options.target.daemon, request, transport.pipes()?, is_cancelled, on_news);
    drop(progress);
    match (outcome, transport.end()) {
        (Err(_), Some(status)) if status.code() == Some(TRY_AGAIN.into()) => Ok(false),
        (Err(error), Some(status)) if !status.success() => {
            Err(anyhow!("{error:#} (the transport's {status})"))
        }
        (outcome, _) => outcome,
    }
}

fn mirror_to_the_end(options: &Mirror, is_cancelled: &dyn Fn() -> bool) -> Result<()> {
    let run = NonZeroU64::new(fastrand::u64(1..));
    let request = Request::Mirror { disk: options.target.disk.clone(), run };
    let mut tries = 0;
    loop {
        let began = Instant::now();
        if mirror_once(options, &request, is_cancelled)? {
            return Ok(());
        }
        tries = if began.elapsed() > A_WHILE { 1 } else { tries + 1 };
        ensure!(tries < MOST_TRIES, "a serving process has ended {tries} streams in a row");
        say("A serving process has been replaced. Carrying on.");
    }
}

fn is_kept(Target { daemon, disk }: &Target) -> Result<bool> {
    let disks: Vec<DiskStatus> = ask(daemon, &Request::List {})?;
    let is_meant = |status: &&DiskStatus| disk.as_ref().is_none_or(|name| *name == status.name);
    let standing = disks.iter().find(is_meant).and_then(|status| status.mirror);
    Ok(standing.is_some_and(|standing| standing.stage == Stage::Unfinished))
}

pub fn mirror(options: &Mirror) -> Result<String> {
    let target = &options.target;
    // A mistake on this side should be told before the transport asks for a password.
    ask::<Value>(&target.daemon, &Request::List {})?;
    let signals = Caught::new()?;
    say("Waiting for the destination.");
    let Err(mut error) = mirror_to_the_end(options, &|| signals.has_come()) else {
        return Ok("The destination has the whole disk, and no guest is using it here.".into());
    };
    // Ctrl-C reaches the transport too, so the daemon may have seen only a broken pipe.
    // A terminal that has gone is an accident too, and no wish to give the migration up.
    if signals.take().is_some_and(|signal| signal != libc::SIGHUP) {
        ask::<Value>(&target.daemon, &Request::CancelMirror { disk: target.disk.clone() })?;
        error = anyhow!("cancelled");
    }
    if is_kept(target).unwrap_or(false) {
        bail!(
            "{error:#}. The disk is kept here, even if its guest leaves. Once the cause is gone, \
             run this again to finish, or give the migration up with `hand-over --cancel`"
        );
    }
    Err(error)
}
