//! What each message does. An error ends the connection, and nothing else.

use anyhow::{Context, Result, ensure};
use vhost::vhost_user::message::{
    VHOST_USER_CONFIG_OFFSET, VhostUserConfig, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
    VhostUserVringState,
};
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use vm_memory::ByteValued;

use super::message::Message;
use super::session::Session;
use super::vring::{EventRole, Vring};
use super::wire::Frame;
use crate::blk;
use crate::transfer::MAX_REGIONS;

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
/// The dirty log is not among them, so QEMU refuses to migrate rather than leave the disk behind.
const PROTOCOL_OFFER: VhostUserProtocolFeatures = VhostUserProtocolFeatures::MQ
    .union(VhostUserProtocolFeatures::REPLY_ACK)
    .union(VhostUserProtocolFeatures::BACKEND_REQ)
    .union(VhostUserProtocolFeatures::CONFIG)
    .union(VhostUserProtocolFeatures::CONFIGURE_MEM_SLOTS);
/// Features that QEMU sets without asking. It turns the log on to measure a guest's dirty rate,
/// which then leaves out the pages that we write.
const TOLERATED: u64 = VhostUserVirtioFeatures::LOG_ALL.bits();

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
            .and_then(|message| self.apply(message));
        let acks = self.protocol_features & VhostUserProtocolFeatures::REPLY_ACK.bits() != 0;
        let ack = |status| (acks && frame.wants_ack).then(|| number(status));
        match result {
            Ok(reply) => Handled { reply: reply.or_else(|| ack(0)), outcome: Ok(()) },
            Err(error) => Handled { reply: ack(1), outcome: Err(error) },
        }
    }

    /// Returns the reply of a message that has one.
    fn apply(&mut self, message: Message) -> Result<Option<Vec<u8>>> {
        match message {
            Message::GetFeatures => return Ok(Some(number(self.offer()))),
            Message::GetProtocolFeatures => return Ok(Some(number(PROTOCOL_OFFER.bits()))),
            Message::GetQueueCount => return Ok(Some(number(self.vrings.len() as u64))),
            Message::GetMaxRegions => return Ok(Some(number(MAX_REGIONS as u64))),
            Message::GetConfig(asked) => return Ok(Some(self.config(asked))),
            Message::GetRingBase { index } => return self.stop_ring(index).map(Some),
            Message::Ignored => {}
            Message::Reset => self.reset(),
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
                let spec = &mut self.stopped(addresses.index)?.state.spec;
                spec.descriptors = addresses.descriptor;
                spec.available = addresses.available;
                spec.used = addresses.used;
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
            Message::EnableRing { index, enable } => self.stopped(index)?.state.enabled = enable,
        }
        Ok(None)
    }

    fn offer(&self) -> u64 {
        blk::features(&self.tenancy.disk) | PROTOCOL_FEATURES
    }

    fn config(&mut self, asked: VhostUserConfig) -> Vec<u8> {
        // This is read first. If the disk grows meanwhile, the front end is only told once too often.
        self.growth.known_size = self.tenancy.disk.volume.size();
        // cloud-hypervisor before 2026 adds this to the offset.
        let offset = asked.offset.checked_sub(VHOST_USER_CONFIG_OFFSET).unwrap_or(asked.offset);
        let bytes = blk::config_space(&self.tenancy.disk, offset as usize, asked.size as usize);
        [asked.as_slice(), &bytes].concat()
    }

    fn reset(&mut self) {
        self.stop_all();
        for vring in &mut self.vrings {
            vring.state.started = false;
            vring.state.enabled = false;
            vring.state.broken = false;
        }
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        let unknown = features & !(self.offer() | TOLERATED);
        ensure!(unknown == 0, "the features {unknown:#x} were not offered");
        self.stop_all();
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
        self.recorder.event(index as usize, EventRole::Kick, None);
        let vring = &mut self.vrings[index as usize];
        if let Some(ring) = vring.mapped(&self.memory) {
            vring.state.base = ring.position();
        }
        vring.state.started = false;
        vring.state.broken = false;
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
