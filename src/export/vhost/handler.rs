//! What each vhost-user message does. An error ends the connection, and nothing else.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use vhost::vhost_user::message::FrontendReq::*;
use vhost::vhost_user::message::{VhostUserProtocolFeatures as Protocol, *};
use virtio_bindings::virtio_blk::VIRTIO_BLK_F_FLUSH;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use vm_memory::ByteValued;

use super::dirty_log::{DirtyLog, LogSpec};
use super::in_flight::{IN_FLIGHT, InFlightRegion, REGION_LEN};
use super::message::{self, IS_REPLY, Message, NEEDS_REPLY, VERSION};
use super::persist::{CHANNEL, LOG, REGIONS};
use super::session::Session;
use super::vring::Vring;
use super::worker::EventRole;
use crate::export::blk;
use crate::sys::socket;
use crate::sys::sync::EventFd;
use crate::transfer::MAX_REGIONS;

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
/// Only a `--migratable` disk offers these two. Without them, QEMU refuses to save or migrate its
/// guest, rather than leave the disk behind. It still sets `LOG_ALL` to measure a dirty rate.
const LOG_ALL: u64 = VhostUserVirtioFeatures::LOG_ALL.bits();
const LOG_SHMFD: u64 = Protocol::LOG_SHMFD.bits();
/// In a message that sets a vring's eventfd: the vring's index, and the sign that there is no fd.
const VRING_INDEX_MASK: u64 = 0xff;
const VRING_NO_FD: u64 = 0x100;

impl Session {
    /// Applies a message and answers it. A front end may ask for the outcome of one that has no
    /// reply of its own, and is then told of a refusal too.
    pub fn handle(&mut self, message: Message, stream: &UnixStream) -> Result<()> {
        self.has_changed = true;
        let Message { code, flags, .. } = message;
        let mut attached = None;
        let mut outcome = self.apply(message, &mut attached);
        // This comes before the reply, after which the front end may rewind the guest or leave.
        if outcome.is_ok() && !self.vrings.iter().any(Vring::is_live) {
            outcome = self.note_stop().and(outcome);
        }
        let may_ack = self.state.protocol_features & Protocol::REPLY_ACK.bits() != 0;
        let fd = attached.as_ref().map(File::as_fd);
        let reply = |body: &[u8]| message::send(stream, code, VERSION | IS_REPLY, body, fd);
        if let Ok(Some(body)) = &outcome {
            reply(body)?;
        } else if may_ack && flags & NEEDS_REPLY != 0 {
            reply(&u64::from(outcome.is_err()).to_ne_bytes())?;
        }
        outcome.map(drop)
    }

    /// Returns the reply of a message that has one, and sets the file that is `attached` to that. A
    /// message is checked before it has any effect.
    fn apply(
        &mut self,
        mut message: Message,
        attached: &mut Option<File>,
    ) -> Result<Option<Vec<u8>>> {
        let request = message.request()?;
        log::debug!("{}: the front end sends {request:?}", self.attachment.disk.name());
        let mut answer = |word: u64| message.no_body().map(|()| Some(word.to_ne_bytes().into()));
        match request {
            GET_FEATURES => return answer(self.features()),
            GET_PROTOCOL_FEATURES => return answer(self.protocol_features()),
            GET_QUEUE_NUM => return answer(self.vrings.len() as u64),
            GET_MAX_MEM_SLOTS => return answer(MAX_REGIONS as u64),
            GET_CONFIG => return Ok(Some(self.config(message.config()?))),
            GET_VRING_BASE => return self.stop_vring(message).map(Some),
            // QEMU sends this to measure a guest's dirty rate, even if the log was never offered.
            SET_LOG_BASE if message.fds.is_empty() => {}
            SET_LOG_BASE => return self.set_log(message),
            GET_INFLIGHT_FD if self.in_flight.is_some() => {
                let VhostUserInflight { num_queues, queue_size, .. } = message.body()?;
                *attached = Some(InFlightRegion::new_file()?);
                // The structure has padding, which must not carry our memory out.
                let mut reply = VhostUserInflight::zeroed();
                reply.mmap_size = REGION_LEN as u64;
                (reply.num_queues, reply.queue_size) = (num_queues, queue_size);
                return Ok(Some(reply.as_slice().into()));
            }
            SET_INFLIGHT_FD if self.in_flight.is_some() => {
                message.body::<VhostUserInflight>()?;
                let file = File::from(message.only_fd()?);
                let region = InFlightRegion::map(&file)?;
                self.stop_all();
                self.recorder.put(IN_FLIGHT, &(), Some(file.as_fd()));
                self.in_flight = Some(region);
            }
            SET_OWNER => message.no_body()?,
            // Whether there is a write cache is not for the guest to choose.
            SET_CONFIG => _ = message.config()?,
            SET_FEATURES => self.set_features(message.body::<VhostUserU64>()?.value)?,
            SET_PROTOCOL_FEATURES => {
                self.state.protocol_features = message.body::<VhostUserU64>()?.value;
            }
            RESET_OWNER | RESET_DEVICE => {
                message.no_body()?;
                self.stop_all();
                for index in 0..self.vrings.len() {
                    self.leave_nonce(index)?;
                    self.vrings[index].set_stopped(&self.memory);
                    self.vrings[index].state.enabled = false;
                }
            }
            SET_BACKEND_REQ_FD => {
                let channel = message.only_fd()?;
                let listens = socket::is_listening(&channel).map_err(|it| message.malformed(it))?;
                message.check(!listens, "its socket is not connected")?;
                message.no_body()?;
                self.recorder.put(CHANNEL, &(), Some(channel.as_fd()));
                self.backend_channel = Some(channel.into());
            }
            SET_MEM_TABLE => {
                let table = message.memory_table()?;
                self.stop_all();
                self.memory.replace(table.into_iter())?;
                self.recorder.delete(REGIONS);
                self.memory.regions().for_each(|(spec, file)| self.recorder.add_region(spec, file));
                self.pinner.iter().for_each(|pinner| pinner.sweep_now());
            }
            ADD_MEM_REG => {
                let (spec, file) = (message.region()?, message.only_fd()?.into());
                self.stop_all();
                self.recorder.add_region(spec, &file);
                self.memory.add(spec, file)?;
            }
            REM_MEM_REG => {
                let spec = message.region()?;
                self.stop_all();
                self.memory.remove(spec.guest_address, spec.size)?;
                self.recorder.remove_region(spec);
                self.pinner.iter().for_each(|pinner| pinner.sweep_now());
                self.await_region();
            }
            SET_VRING_NUM => {
                let VhostUserVringState { index, num } = message.body()?;
                let size = u16::try_from(num).ok().filter(|size| size.is_power_of_two());
                let bad_size = || format!("a ring of {num} is not a power of two up to 32768");
                self.idle_vring(index)?.state.layout.size = size.with_context(bad_size)?;
            }
            SET_VRING_ADDR => {
                let addresses: VhostUserVringAddr = message.body()?;
                let state = &mut self.idle_vring(addresses.index)?.state;
                state.layout.descriptors = addresses.descriptor;
                state.layout.available = addresses.available;
                state.layout.used = addresses.used;
                let is_logged = addresses.flags & VhostUserVringAddrFlags::VHOST_VRING_F_LOG.bits();
                state.log_address = (is_logged != 0).then_some(addresses.log);
            }
            SET_VRING_BASE => {
                let VhostUserVringState { index, num } = message.body()?;
                self.idle_vring(index)?.state.base = num as u16;
            }
            SET_VRING_KICK => self.set_event(EventRole::Kick, message)?,
            SET_VRING_CALL => self.set_event(EventRole::Call, message)?,
            SET_VRING_ERR => self.set_event(EventRole::Error, message)?,
            // cloud-hypervisor pauses with this alone, so disabling drains the queue too.
            SET_VRING_ENABLE => {
                let VhostUserVringState { index, num } = message.body()?;
                message.check(num <= 1, "it is neither on nor off")?;
                self.idle_vring(index)?;
                if num == 0 {
                    self.leave_nonce(index as usize)?;
                }
                self.vrings[index as usize].state.enabled = num == 1;
            }
            _ => return Err(message.malformed("it needs a feature that was not offered")),
        }
        Ok(None)
    }

    fn features(&self) -> u64 {
        let disk = &self.attachment.disk;
        blk::features(disk) | PROTOCOL_FEATURES | if disk.settings.migratable { LOG_ALL } else { 0 }
    }

    fn protocol_features(&self) -> u64 {
        let basic = Protocol::MQ | Protocol::REPLY_ACK | Protocol::CONFIGURE_MEM_SLOTS;
        let log = if self.attachment.disk.settings.migratable { LOG_SHMFD } else { 0 };
        let in_flight = if self.in_flight.is_some() { Protocol::INFLIGHT_SHMFD.bits() } else { 0 };
        (basic | Protocol::CONFIG | Protocol::BACKEND_REQ).bits() | log | in_flight
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        let unknown = features & !(self.features() | LOG_ALL);
        ensure!(unknown == 0, "the features {unknown:#x} were not offered");
        log::debug!("{}: the front end sets the features {features:#x}", self.name());
        self.stop_all();
        self.state.lacks_flush = features & 1 << VIRTIO_BLK_F_FLUSH == 0;
        let was_logging = std::mem::replace(&mut self.state.is_logging, features & LOG_ALL != 0);
        if was_logging && !self.state.is_logging && self.log.take().is_some() {
            self.recorder.delete(LOG);
        }
        for vring in &mut self.vrings {
            vring.state.layout.event_index = features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
            // Without protocol features there is no message that enables a vring.
            vring.state.enabled |= features & PROTOCOL_FEATURES == 0;
        }
        Ok(())
    }

    /// cloud-hypervisor sends a new log for each pass, and reads the old one once we have replied.
    fn set_log(&mut self, mut message: Message) -> Result<Option<Vec<u8>>> {
        let (body, fd): (VhostUserLog, _) = (message.body()?, message.only_fd()?);
        if self.state.protocol_features & LOG_SHMFD == 0 {
            return Ok(None);
        }
        let migratable = self.attachment.disk.settings.migratable;
        ensure!(migratable, "it has sent a dirty log, which only a disk with --migratable takes");
        let spec = LogSpec { size: body.mmap_size, offset: body.mmap_offset };
        let log = DirtyLog::map(spec, fd.try_clone()?.into())?;
        self.stop_all();
        self.recorder.put(LOG, &spec, Some(fd.as_fd()));
        self.log = Some(log);
        Ok(Some(body.as_slice().into()))
    }

    fn config(&mut self, asked: VhostUserConfig) -> Vec<u8> {
        // This comes first: if the disk grows meanwhile, the front end is only told once too often.
        self.state.known_size = self.attachment.disk.store.size();
        // cloud-hypervisor before 2026 adds this to the offset.
        let offset = asked.offset.checked_sub(VHOST_USER_CONFIG_OFFSET).unwrap_or(asked.offset);
        let bytes = blk::config_space(&self.attachment.disk, offset as usize, asked.size as usize);
        [asked.as_slice(), &bytes].concat()
    }

    fn set_event(&mut self, role: EventRole, mut message: Message) -> Result<()> {
        let word = message.body::<VhostUserU64>()?.value;
        let fd = (word & VRING_NO_FD == 0).then(|| message.only_fd()).transpose()?;
        let event = fd.map(EventFd::adopt).transpose().map_err(|error| message.malformed(error))?;
        let index = (word & VRING_INDEX_MASK) as usize;
        self.idle_vring(index as u32)?;
        self.recorder.event(index, role, event.as_ref());
        self.vrings[index].events[role as usize] = event.map(Arc::new);
        self.vrings[index].state.started |= matches!(role, EventRole::Kick);
        Ok(())
    }

    /// Returns the reply that says where the vring has stopped.
    fn stop_vring(&mut self, mut message: Message) -> Result<Vec<u8>> {
        let VhostUserVringState { index, .. } = message.body()?;
        self.idle_vring(index)?;
        self.leave_nonce(index as usize)?;
        self.recorder.event(index as usize, EventRole::Kick, None);
        let vring = &mut self.vrings[index as usize];
        if let Some(virtqueue) = vring.mapped(&self.memory) {
            vring.state.base = virtqueue.used_index();
        }
        vring.set_stopped(&self.memory);
        vring.events[EventRole::Kick as usize] = None;
        Ok(VhostUserVringState::new(index, vring.state.base.into()).as_slice().into())
    }

    /// Stops a vring's worker, so that the vring may be changed.
    fn idle_vring(&mut self, index: u32) -> Result<&mut Vring> {
        let (index, count) = (index as usize, self.vrings.len());
        ensure!(index < count, "there is no queue {index}: --num-queues is {count}");
        self.stop_workers(index..index + 1);
        Ok(&mut self.vrings[index])
    }
}
