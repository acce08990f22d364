//! What the control commands do.

use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};

use super::contents::{self, OpenedImage};
use super::holds::USER;
use super::server::Server;
use crate::api::{self, Done, Request, Resized, Response};
use crate::disk::{Action, Limits, Process};
use crate::sys::socket;
use crate::text::size::Size;

impl Server {
    pub fn execute(&self, request: Request, client: &UnixStream) -> Result<Response> {
        self.check_not_on_own_disk(&request)?;
        let report = &api::progress_to(client);
        let fetch = |attached: bool| attached.then(|| api::fetch_file(client)).transpose();
        Ok(match request {
            Request::Status {} => Response::Status(self.status()),
            Request::List {} => Response::Disks(self.status().disks),
            Request::Add { mut disk, owner, attached, note } => {
                ensure!(
                    disk.socket_path.is_some() || disk.ublk,
                    "the disk needs a socket-path, or ublk"
                );
                self.changeable.lock().defaults.apply(&mut disk);
                let image = fetch(attached)?.map(|file| OpenedImage { file, note });
                let served = self.add(&disk, owner, image)?;
                log::info!(
                    "{}: added, with {}",
                    served.disk.name(),
                    Size(served.disk.store.size())
                );
                Response::Disk(Box::new(self.disk_status(&served)))
            }
            Request::Remove { disk, force, owner } => {
                self.remove_by_name(disk, force, owner)?;
                Response::Done(Done {})
            }
            Request::Move { disk, from, to } => {
                Response::Moved(self.move_between(disk, &from, &to, report)?)
            }
            Request::Park { disk, to, hold, while_client_lives } => {
                let process =
                    Process::with_id(socket::peer_pid(client)).filter(|_| while_client_lives);
                Response::Moved(self.park(
                    hold.as_deref().unwrap_or(USER),
                    disk,
                    to,
                    process,
                    report,
                )?)
            }
            Request::Unpark { disk, hold } => {
                Response::Moved(self.unpark(hold.as_deref().unwrap_or(USER), disk, report)?)
            }
            Request::Save { disk, file, attached } => {
                let served = self.one(disk)?;
                Response::Saved(contents::save_for_client(
                    &served,
                    &file,
                    fetch(attached)?,
                    report,
                )?)
            }
            Request::Mirror { disk, run } => Response::Streamed(self.mirror(disk, run, client)?),
            Request::CancelMirror { disk } => {
                self.one(disk)?.mirroring.cancel()?;
                Response::Done(Done {})
            }
            Request::Receive { disk, wait, force } => {
                Response::Streamed(self.receive(disk, wait, force.into(), client)?)
            }
            Request::HandOver { disk, action } => {
                Response::HandedOver(self.hand_over(disk, action)?)
            }
            Request::Wipe { disk, force } => {
                let served = self.one(disk)?;
                served.wipe(force.into())?;
                log::info!("{}: wiped", served.disk.name());
                Response::Done(Done {})
            }
            Request::Limit { disk, max_iops, max_bandwidth, memory_limit } => {
                let _alone = self.lock_membership()?;
                let served = self.one(disk)?;
                if let Some(Size(bytes)) = memory_limit {
                    served.disk.store.raise_memory_limit(bytes)?;
                }
                let old = served.disk.limiter.get();
                let limits = Limits {
                    iops: max_iops.unwrap_or(old.iops),
                    bandwidth: max_bandwidth.map_or(old.bandwidth, |it| it.0),
                };
                served.set_limits(limits)?;
                Response::Limits(limits)
            }
            Request::Resize { disk, size } => {
                let served = self.one(disk)?;
                served.resize(size)?;
                Response::Resized(Resized { disk: served.disk.name().into(), bytes: size })
            }
            Request::Reload { config, attached, dry_run } => {
                Response::Reloaded(self.reload(config, attached, client, dry_run)?)
            }
            Request::ExpectStop { manner } => {
                self.stop.lock().expected = Some(manner);
                Response::Done(Done {})
            }
            Request::ParkingCost {} => Response::ParkingCost(self.parking_cost()),
            Request::Stop { .. } => anyhow::bail!("a stop is not carried out among other commands"),
            Request::Restart { .. } => anyhow::bail!("only the parent process can restart"),
        })
    }

    fn remove_by_name(&self, name: String, force: bool, owner: Option<String>) -> Result<()> {
        let _alone = self.lock_membership()?;
        let actual_owner = self.disks.lock().get(&name).and_then(|it| it.record.owner.clone());
        if owner.is_some() && owner != actual_owner {
            return Ok(());
        }
        let action = if owner.is_some() { Action::RemoveByOwner } else { Action::Remove };
        self.remove(&*self.one(Some(name))?, action, force.into())
    }
}
