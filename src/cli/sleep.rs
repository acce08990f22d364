//! Parking the disks before the host sleeps, through logind's inhibitor locks.
//!
//! A *delay* lock holds a suspend up for a few seconds, in which the disks are parked. While
//! parking would take longer, *block* locks keep the host awake. The package's services have sleep
//! units instead, which can take their time.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use zbus::blocking::{Connection, Proxy};
use zbus::zvariant::OwnedFd;

use super::client::{HOST_SERVICE, SERVICE};
use crate::api::status::DiskStatus;
use crate::api::{self, ParkingCost, Request};
use crate::sys::spawn;
use crate::text::size::Size;
use crate::text::throttled_log::warn_throttled;

/// The name of the park request. The sleep units use the same.
const PARK_REQUEST: &str = "sleep";
/// How often the daemon is asked what parking would cost.
const POLL_PERIOD: Duration = Duration::from_secs(2);

/// Starts the threads that park the daemon at `control` around each sleep.
pub fn guard(control: PathBuf) {
    if [SERVICE, HOST_SERVICE].map(Path::new).contains(&&*control) {
        return;
    }
    let _ = spawn("sleep", move || {
        // A host with no logind has nobody to ask.
        let logind = Logind::connect().inspect_err(|error| log::debug!("no logind: {error:#}"));
        let Ok(logind) = logind else { return };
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
        let proxy = zbus::blocking::proxy::Builder::<Proxy<'static>>::new(&Connection::system()?)
            .destination("org.freedesktop.login1")?
            .path("/org/freedesktop/login1")?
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
        let mut signals = self.proxy.receive_signal("PrepareForSleep")?;
        // This process may have taken the place of one that had parked the disks.
        let mut is_about_to_sleep: bool = self.proxy.get_property("PreparingForSleep")?;
        let disks: Vec<DiskStatus> = api::call(control, &Request::List {}).unwrap_or_default();
        let mut is_parked = disks.iter().flat_map(|it| &it.life.holds).any(|it| it == PARK_REQUEST);
        let mut lock = None;
        loop {
            if !is_about_to_sleep {
                lock = Some(self.inhibit("sleep", "delay", "Disks have to leave the GPU")?);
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
            // While no serving process answers, the locks stay as they are.
            if let Ok(cost) = api::call(control, &Request::ParkingCost {}) {
                match self.reason_to_block(&cost) {
                    Some(why) if locks.is_none() => locks = Some(self.block(&why)),
                    None if locks.take().is_some() => log::info!("the host may sleep again"),
                    _ => {}
                }
            }
            std::thread::sleep(POLL_PERIOD);
        }
    }

    fn reason_to_block(&self, cost: &ParkingCost) -> Option<String> {
        let disk = cost.needed.first()?;
        let delay = self.longest_delay;
        let trouble = match cost.seconds {
            None => "there is too little RAM to park".into(),
            Some(seconds) if seconds < delay.as_secs_f64() => return None,
            Some(_) => format!("logind waits only {delay:?}, which is too short to park"),
        };
        let advice = "run `vhost-user-vram park` first";
        Some(format!("the disk '{disk}' is in use, and {trouble} {}: {advice}", Size(cost.bytes)))
    }

    fn block(&self, why: &str) -> Vec<OwnedFd> {
        let on_sleep = self.inhibit("sleep", "block", why);
        // By default logind suspends at the closing of a lid whatever locks there are on sleep.
        let on_the_lid = self.inhibit("handle-lid-switch", "block", why);
        match &on_sleep {
            Ok(_) => log::warn!("the host is kept awake, since {why}"),
            Err(error) => log::warn!("a suspend would lose data, since {why}. {error:#}"),
        }
        on_sleep.into_iter().chain(on_the_lid).collect()
    }
}

fn set_parked(control: &Path, is_parked: bool) {
    let hold = Some(PARK_REQUEST.into());
    let request = match is_parked {
        true => Request::Park { disk: None, to: None, hold, while_client_lives: false },
        false => Request::Unpark { disk: None, hold },
    };
    if let Err(error) = api::call::<api::Moved>(control, &request) {
        let doing = if is_parked { "park before" } else { "unpark after" };
        warn_throttled!("cannot {doing} the host's sleep: {error:#}");
    }
}
