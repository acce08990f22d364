//! Parking the disks before the host sleeps, through logind's inhibitor locks.
//!
//! A *delay* lock holds a suspend up for a few seconds, in which the disks are parked. While that
//! would not do, *block* locks keep the host awake. The package's services have sleep units instead,
//! which can take their time.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use zbus::blocking::{Connection, Proxy};
use zbus::zvariant::OwnedFd;

use super::locate;
use crate::api::status::DiskStatus;
use crate::api::{self, ParkingCost, Request};
use crate::sys::spawn;
use crate::text::size::Size;
use crate::text::throttled_log::warn_throttled;

/// The same as the sleep units take.
const HOLD: &str = "sleep";
/// How often the cost of parking is looked at.
const LOOK_EVERY: Duration = Duration::from_secs(2);
/// By default logind suspends at the closing of a lid whatever locks there are on sleep.
const BLOCKED: [&str; 2] = ["sleep", "handle-lid-switch"];

/// Guards the daemon at `control` from now on, on threads of its own.
pub fn guard(control: PathBuf) {
    if locate::is_of_a_service(&control) {
        return;
    }
    let _ = spawn("sleep", move || {
        // A host with no logind has nobody to ask.
        let Ok(logind) = Logind::connect() else { return };
        let (other, path) = (logind.clone(), control.clone());
        let _ = spawn("keep-host-awake", move || other.block_while_parking_is_slow(&path));
        if let Err(error) = logind.park_around_each_sleep(&control) {
            log::warn!("the disks are not parked when the host sleeps: {error:#}");
        }
    });
}

#[derive(Clone)]
struct Logind {
    proxy: Proxy<'static>,
    longest_delay: Duration,
}

impl Logind {
    fn connect() -> Result<Self> {
        let (name, path) = ("org.freedesktop.login1", "/org/freedesktop/login1");
        let proxy = zbus::blocking::proxy::Builder::<Proxy<'static>>::new(&Connection::system()?)
            .destination(name)?
            .path(path)?
            .interface("org.freedesktop.login1.Manager")?
            .cache_properties(zbus::proxy::CacheProperties::No)
            .build()?;
        let longest_delay = Duration::from_micros(proxy.get_property("InhibitDelayMaxUSec")?);
        Ok(Self { proxy, longest_delay })
    }

    /// The lock lasts until the result is dropped.
    fn inhibit(&self, what: &str, mode: &str, why: &str) -> Result<OwnedFd> {
        let lock = self.proxy.call("Inhibit", &(what, "vhost-user-vram", why, mode));
        lock.with_context(|| format!("logind gives no {mode} lock on {what}"))
    }

    fn park_around_each_sleep(&self, control: &Path) -> Result<()> {
        let delay = || self.inhibit("sleep", "delay", "Disks have to leave the GPU");
        let mut signals = self.proxy.receive_signal("PrepareForSleep")?;
        // This process may have taken the place of one that had parked the disks.
        let mut is_about_to_sleep: bool = self.proxy.get_property("PreparingForSleep")?;
        let mut is_parked = has_hold(control);
        let mut lock = None;
        loop {
            if !is_about_to_sleep {
                lock = Some(delay()?);
            }
            if is_about_to_sleep != is_parked {
                set_parked(control, is_about_to_sleep);
                is_parked = is_about_to_sleep;
            }
            lock.take_if(|_| is_about_to_sleep);
            let signal = signals.next().context("the system bus has gone")?;
            is_about_to_sleep = signal.body().deserialize()?;
        }
    }

    fn block_while_parking_is_slow(&self, control: &Path) {
        let mut locks: Option<Vec<OwnedFd>> = None;
        loop {
            let cost = api::call(control, &Request::ParkingCost {});
            // While no serving process answers, the locks stay as they are.
            if let Ok(cost) = cost {
                match self.reason_to_block(&cost) {
                    Some(why) if locks.is_none() => locks = Some(self.block(&why)),
                    None if locks.take().is_some() => log::info!("the host may sleep again"),
                    _ => {}
                }
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }

    fn reason_to_block(&self, cost: &ParkingCost) -> Option<String> {
        let disk = cost.needed.first()?;
        let trouble = match cost.seconds {
            None => "there is too little RAM to park".into(),
            Some(seconds) if seconds < self.longest_delay.as_secs_f64() => return None,
            Some(_) => {
                format!("logind waits only {:?}, which is too short to park", self.longest_delay)
            }
        };
        Some(format!(
            "the disk '{disk}' is in use, and {trouble} {}: run `vhost-user-vram park` first",
            Size(cost.bytes)
        ))
    }

    fn block(&self, why: &str) -> Vec<OwnedFd> {
        let [on_sleep, on_the_lid] = BLOCKED.map(|what| self.inhibit(what, "block", why));
        match &on_sleep {
            Ok(_) => log::warn!("the host is kept awake, since {why}"),
            Err(error) => log::warn!("a suspend would lose data, since {why}. {error:#}"),
        }
        on_sleep.into_iter().chain(on_the_lid).collect()
    }
}

fn has_hold(control: &Path) -> bool {
    let disks: Vec<DiskStatus> = api::call(control, &Request::List {}).unwrap_or_default();
    disks.iter().flat_map(|disk| &disk.life.holds).any(|hold| hold == HOLD)
}

fn set_parked(control: &Path, is_parked: bool) {
    let hold = Some(HOLD.into());
    let request = match is_parked {
        true => Request::Park { disk: None, to: None, hold, while_client_lives: false },
        false => Request::Unpark { disk: None, hold },
    };
    if let Err(error) = api::call::<api::Moved>(control, &request) {
        let doing = if is_parked { "park before" } else { "unpark after" };
        warn_throttled!("cannot {doing} the host's sleep: {error:#}");
    }
}
