//! The subcommands of a live migration: `mirror`, which runs the transport, and `receive`.
//!
//! Both only pass two descriptors to their daemon, and wait. A stream ends with either serving
//! process, so `mirror` then runs the transport again, and the daemons carry on where they were.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::num::NonZeroU64;
use std::os::fd::AsFd;
use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::child;
use super::client::{Signals, Target, wait_until};
use super::output::{ProgressMeter, say};
use crate::api::{Call, InterimReply, Request, Streamed};
use crate::mirror::Stage;
use crate::text::quote::quoted;

/// The status by which `receive` tells `mirror`, through the transport, to start it again. It is
/// `EX_TEMPFAIL` of sysexits.h.
const TRY_AGAIN: u8 = 75;
/// `mirror` gives up after this many streams in a row that each ended within `SHORT_STREAM`.
const MOST_TRIES: u32 = 10;
const SHORT_STREAM: Duration = Duration::from_secs(10);
/// How long a transport whose pipes are closed may take to end by itself.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Mirror {
    #[command(flatten)]
    target: Target,
    /// The transport: a command that leads to `receive`, like ssh HOST vhost-user-vram receive
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Receive {
    /// How long a guest that arrives before its data waits, until it gets I/O errors [default: 120]
    #[arg(long, value_name = "SECONDS")]
    wait: Option<u32>,
    /// Overwrite the data that the disk holds, even if it is reserved for a guest
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    target: Target,
}

/// Returns false if the serving process has left before the stream's end.
fn stream(call: Call<'_>, mut on_news: impl FnMut(InterimReply)) -> Result<bool> {
    Ok(call.try_once::<Streamed>(&mut on_news)?.is_some_and(|it| it.finished))
}

pub fn receive(Receive { wait, force, target }: Receive) -> Result<ExitCode> {
    let (input, output) = (std::io::stdin(), std::io::stdout());
    ensure!(
        !input.is_terminal() && !output.is_terminal(),
        "`receive` is started by `mirror`, and not on a terminal: \
         vhost-user-vram mirror -- ssh -T HOST vhost-user-vram receive"
    );
    // The transport shows our errors among those of `mirror`, so they say where they arose.
    target.daemon.check_is_unambiguous(target.disk().as_deref()).context("at the destination")?;
    let request = &Request::Receive { disk: target.disk(), wait, force };
    let files = &[input.as_fd(), output.as_fd()];
    let call = Call { path: target.daemon.socket()?, request, files, is_cancelled: &|| false };
    if stream(call, |_| ()).context("at the destination")? {
        return Ok(ExitCode::SUCCESS);
    }
    log::warn!("the destination's serving process has been replaced, so the stream has ended");
    Ok(TRY_AGAIN.into())
}

pub fn mirror(options: &Mirror) -> Result<String> {
    let target = &options.target;
    // A mistake on this side should be told before the transport asks for a password.
    target.daemon.tell(&Request::List {})?;
    let signals = Signals::catch()?;
    say("Waiting for the destination.");
    let Err(mut error) = mirror_to_the_end(options, &signals) else {
        return Ok("The destination has the whole disk, and no guest is using it here.".into());
    };
    // Ctrl-C reaches the transport too, so the daemon may have seen only a broken pipe. SIGHUP
    // means that the terminal has gone, which is an accident and no wish to cancel.
    if signals.take().is_some_and(|signal| signal != libc::SIGHUP) {
        target.daemon.tell(&Request::CancelMirror { disk: target.disk() })?;
        error = anyhow!("cancelled");
    }
    let mirror = target.disks().unwrap_or_default().first().and_then(|disk| disk.mirror);
    ensure!(
        mirror.is_none_or(|mirror| mirror.stage != Stage::Unfinished),
        "{error:#}. The disk is kept here, even if its guest leaves. Once the cause is gone, run \
         this again to finish, or give the migration up with `hand-over --cancel`"
    );
    Err(error)
}

fn mirror_to_the_end(options: &Mirror, signals: &Signals) -> Result<()> {
    let run = NonZeroU64::new(fastrand::u64(1..));
    let request = Request::Mirror { disk: options.target.disk(), run };
    let mut tries = 0;
    loop {
        let began = Instant::now();
        if mirror_once(options, &request, signals)? {
            return Ok(());
        }
        tries = if began.elapsed() > SHORT_STREAM { 1 } else { tries + 1 };
        ensure!(tries < MOST_TRIES, "a serving process has ended {tries} streams in a row");
        say("A serving process has been replaced. Carrying on.");
    }
}

/// Runs the transport once. Returns false if a serving process has cut the stream short.
fn mirror_once(options: &Mirror, request: &Request, signals: &Signals) -> Result<bool> {
    let path = options.target.daemon.socket()?;
    let mut command = child::command(&options.command);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let cannot_run = || format!("cannot run {}", quoted(&options.command[0].to_string_lossy()));
    let mut transport = command.spawn().with_context(cannot_run)?;
    let pipes = transport.stdout.take().zip(transport.stdin.take());
    let pipes = pipes.context("the transport has no pipes")?;
    let files = &[pipes.0.as_fd(), pipes.1.as_fd()];
    let call = Call { path, request, files, is_cancelled: &|| signals.is_pending() };
    let mut progress = ProgressMeter::default();
    let outcome = stream(call, move |reply| show(reply, &mut progress));
    drop(pipes);

    wait_until(EXIT_TIMEOUT, || matches!(transport.try_wait(), Ok(Some(_))));
    let Ok(Some(status)) = transport.try_wait() else {
        log::debug!("the transport has not ended in {EXIT_TIMEOUT:?}, and is killed");
        let _ = transport.kill().and_then(|()| transport.wait());
        return outcome;
    };
    match outcome {
        Err(_) if status.code() == Some(TRY_AGAIN.into()) => Ok(false),
        Err(error) if !status.success() => bail!("{error:#} (the transport's {status})"),
        outcome => outcome,
    }
}

fn show(reply: InterimReply, progress: &mut ProgressMeter) {
    let stage = match reply {
        InterimReply::Progress { done, total } => return progress.show(done, total),
        InterimReply::Stage(stage) => stage,
    };
    let text = match stage {
        Stage::InStep => "In step: migrate the guest now. This ends when the guest has left.",
        Stage::CatchingUp => "Catching up. Writes are slowed if they outrun the link.",
        Stage::Stalled => "The pipe has stalled. The guest runs on: do not migrate it now.",
        _ => return,
    };
    // This ends the line of the bar.
    *progress = ProgressMeter::default();
    say(text);
}
