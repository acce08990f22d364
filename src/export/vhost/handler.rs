//! What each message does. An error ends the connection, and nothing else.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use vhost::vhost_user::message::{
    VHOST_USER_CONFIG_OFFSET, VhostUserConfig, VhostUserLog, VhostUserProtocolFeatures,
    VhostUserVirtioFeatures, VhostUserVringAddrFlags, VhostUserVringState,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use vm_memory::ByteValued;

use super::dirty_log::{DirtyLog, LogSpec};
use super::message::Message;
use super::session::Session;
use super::vring::{EventRole, Vring};
use super::wire::Frame;
use crate::export::blk;
use crate::transfer::MAX_REGIONS;

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
const PROTOCOL_OFFER: VhostUserProtocolFeatures = VhostUserProtocolFeatures::MQ
    .union(VhostUserProtocolFeatures::REPLY_ACK)
    .union(VhostUserProtocolFeatures::BACKEND_REQ)
    .union(VhostUserProtocolFeatures::CONFIG)
    .union(VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS);
/// Only a `--migratable` disk offers these two. With any other, QEMU refuses to save or migrate its
/// guest, rather than leave the disk behind. It still sets the first to measure a dirty rate.
const LOG_ALL: u64 = VhostUserVirtioFeatures::LOG_ALL.bits();
const LOG_SHMFD: u64 = VhostUserProtocolFeatures::LOG_SHMFD.bits();

/// A message's outcome, and what to send back. A refusal may be acknowledged too.
pub struct Handled {
    pub reply: Option<Vec<u8>>,
    pub outcome: Result<()>,
}

fn number(value: u64) -> Vec<u8> {
    value.to_ne_bytes().into()
}

impl Session {
    pub fn handle(&mut self, frame: Frame) -> Handled {
        self.has_news = true;
        let result = Message::parse(frame.code, &frame.body, frame.fds)
            .and_then(|message| self.apply(message))
            .and_then(|reply| self.note_if_stopped().map(|()| reply));
        let acks = self.protocol_features & VhostUserProtocolFeatures::REPLY_ACK.bits() != 0;
        let ack = |status| (acks && frame.wants_ack).then(|| number(status));
        match result {
            Ok(reply) => Handled { reply: reply.or_else(|| ack(0)), outcome: Ok(()) },
            Err(error) => Handled { reply: ack(1), outcome: Err(error) },
        }
    }

    /// This comes before the reply, after which the front end may rewind the guest or leave.
    fn note_if_stopped(&mut self) -> Result<()> {
        if self.vrings.iter().any(Vring::is_live) { Ok(()) } else { self.note_stop() }
    }

    /// Returns the reply of a message that has one.
    fn apply(&mut self, message: Message) -> Result<Option<Vec<u8>>> {
        match message {
            Message::GetFeatures => return Ok(Some(number(self.offer()))),
            Message::GetProtocolFeatures => return Ok(Some(number(self.protocol_offer()))),
            Message::GetQueueCount => return Ok(Some(number(self.vrings.len() as u64))),
            Message::GetMaxRegions => return Ok(Some(number(MAX_REGIONS as u64))),
            Message::GetConfig(asked) => return Ok(Some(self.config(asked))),
            Message::GetRingBase { index } => return self.stop_ring(index).map(Some),
            Message::SetLog(spec, file) => return self.set_log(spec, file),
            Message::Ignored => {}
            Message::Reset => self.reset()?,
            Message::SetFeatures(features) => self.set_features(features)?,
            Message::SetProtocolFeatures(features) => self.protocol_features = features,
            Message::SetChannel(channel) => {
                self.recorder.channel(&channel);
                self.growth.channel = Some(channel);
            }
            Message::SetMemoryTable(table) => {
                self.stop_all();
                self.memory.replace(table.into_iter())?;
                self.recorder.remove_all_regions();
                for (spec, file) in self.memory.regions() {
                    self.recorder.add_region(spec, file);
                }
                self.unpin_removed_regions();
            }
            Message::AddRegion(spec, file) => {
                self.stop_all();
                self.recorder.add_region(spec, &file);
                self.memory.add(spec, file)?;
            }
            Message::RemoveRegion(spec) => {
                self.stop_all();
                self.memory.remove(spec.guest_address, spec.size)?;
                self.recorder.remove_region(spec);
                self.unpin_removed_regions();
                self.await_region();
            }
            Message::SetRingSize { index, size } => {
                let valid = u16::try_from(size).ok().filter(|size| size.is_power_of_two());
                self.stopped(index)?.state.spec.size = valid.with_context(|| {
                    format!("a ring of {size} is not a power of two up to 32768")
                })?;
            }
            Message::SetRingAddresses(addresses) => {
                let state = &mut self.stopped(addresses.index)?.state;
                state.spec.descriptors = addresses.descriptor;
                state.spec.available = addresses.available;
                state.spec.used = addresses.used;
                let is_logged = addresses.flags & VhostUserVringAddrFlags::VHOST_VRING_F_LOG.bits();
                state.log_address = (is_logged != 0).then_some(addresses.log);
            }
            Message::SetRingBase { index, base } => self.stopped(index)?.state.base = base,
            Message::SetRingEvent { index, role, event } => {
                self.stopped(index)?;
                self.recorder.event(index as usize, role, event.as_ref());
                let vring = &mut self.vrings[index as usize];
                vring.set_event(role, event);
                vring.state.started |= matches!(role, EventRole::Kick);
            }
            // cloud-hypervisor pauses with this alone, so disabling drains the ring too.
            Message::EnableRing { index, enable } => {
                self.stopped(index)?;
                if !enable {
                    self.leave_nonce(index as usize)?;
                }
                self.vrings[index as usize].state.enabled = enable;
            }
        }
        Ok(None)
    }

    fn offer(&self) -> u64 {
        let disk = &self.attachment.disk;
        blk::features(disk) | PROTOCOL_FEATURES | if disk.settings.migratable { LOG_ALL } else { 0 }
    }

    fn protocol_offer(&self) -> u64 {
        PROTOCOL_OFFER.bits() | if self.attachment.disk.settings.migratable { LOG_SHMFD } else { 0 }
    }

    /// cloud-hypervisor sends a new log for each pass, and reads the old one once we have replied.
    fn set_log(&mut self, spec: LogSpec, file: File) -> Result<Option<Vec<u8>>> {
        if self.protocol_features & LOG_SHMFD == 0 {
            return Ok(None);
        }
        ensure!(
            self.attachment.disk.settings.migratable,
            "it has sent a dirty log, which only a disk with --migratable takes"
        );
        let log = DirtyLog::map(spec, file.try_clone()?)?;
        self.stop_all();
        self.recorder.log(Some((spec, &file)));
        self.logging.log = Some(log);
        Ok(Some(VhostUserLog::new(spec.size, spec.offset).as_slice().into()))
    }

    fn config(&mut self, asked: VhostUserConfig) -> Vec<u8> {
        // This is read first. If the disk grows meanwhile, the front end is only told once too often.
        self.growth.known_size = self.attachment.disk.store.size();
        // cloud-hypervisor before 2026 adds this to the offset.
        let offset = asked.offset.checked_sub(VHOST_USER_CONFIG_OFFSET).unwrap_or(asked.offset);
        let bytes = blk::config_space(&self.attachment.disk, offset as usize, asked.size as usize);
        [asked.as_slice(), &bytes].concat()
    }

    fn reset(&mut self) -> Result<()> {
        self.stop_all();
        for index in 0..self.vrings.len() {
            self.leave_nonce(index)?;
            self.vrings[index].leave(&self.memory);
            self.vrings[index].state.enabled = false;
        }
        Ok(())
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        let unknown = features & !(self.offer() | LOG_ALL);
        ensure!(unknown == 0, "the features {unknown:#x} were not offered");
        self.stop_all();
        let was_on = std::mem::replace(&mut self.logging.is_on, features & LOG_ALL != 0);
        if was_on && !self.logging.is_on && self.logging.log.take().is_some() {
            self.recorder.log(None);
        }
        for vring in &mut self.vrings {
            vring.state.spec.event_index = features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
            // Without protocol features there is no message that enables a ring.
            vring.state.enabled |= features & PROTOCOL_FEATURES == 0;
        }
        Ok(())
    }

    /// Returns the reply that says where the ring has stopped.
    fn stop_ring(&mut self, index: u32) -> Result<Vec<u8>> {
        self.stopped(index)?;
        self.leave_nonce(index as usize)?;
        self.recorder.event(index as usize, EventRole::Kick, None);
        let vring = &mut self.vrings[index as usize];
        if let Some(ring) = vring.mapped(&self.memory) {
            vring.state.base = ring.position();
        }
        vring.leave(&self.memory);
        vring.kick = None;
        Ok(VhostUserVringState::new(index, vring.state.base.into()).as_slice().into())
    }

    /// A ring whose thread has stopped, so that it may be changed.
    fn stopped(&mut self, index: u32) -> Result<&mut Vring> {
        let index = index as usize;
        let count = self.vrings.len();
        ensure!(index < count, "there is no queue {index}: --num-queues is {count}");
        self.stop(index..index + 1);
        Ok(&mut self.vrings[index])
    }

    fn unpin_removed_regions(&self) {
        if let Some(pinner) = &self.pinner {
            pinner.sweep_now();
        }
    }
}
