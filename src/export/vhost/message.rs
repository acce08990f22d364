//! The vhost-user messages that a block device gets, parsed and checked.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow, bail, ensure};
use vhost::vhost_user::message::{
    FrontendReq, VhostUserConfig, VhostUserEmpty, VhostUserLog, VhostUserMemory,
    VhostUserMemoryRegion, VhostUserMsgValidator, VhostUserSingleMemoryRegion, VhostUserU64,
    VhostUserVringAddr, VhostUserVringState,
};

use super::dirty_log::LogSpec;
use super::vring::EventRole;
use crate::sys::event::Event;
use crate::sys::socket;
use crate::transfer::RegionSpec;

/// In a message that sets a ring's event: the ring's index, and the sign that there is no event.
const INDEX_BITS: u64 = 0xff;
const NO_EVENT: u64 = 0x100;

pub enum Message {
    /// It asks for nothing that this device has to do.
    Ignored,
    Reset,
    GetFeatures,
    SetFeatures(u64),
    GetProtocolFeatures,
    SetProtocolFeatures(u64),
    GetQueueCount,
    GetConfig(VhostUserConfig),
    /// The socket on which we may send messages of our own.
    SetChannel(UnixStream),
    GetMaxRegions,
    SetMemoryTable(Vec<(RegionSpec, File)>),
    AddRegion(RegionSpec, File),
    RemoveRegion(RegionSpec),
    SetLog(LogSpec, File),
    SetRingSize {
        index: u32,
        size: u32,
    },
    SetRingAddresses(VhostUserVringAddr),
    SetRingBase {
        index: u32,
        base: u16,
    },
    /// This also stops the ring.
    GetRingBase {
        index: u32,
    },
    SetRingEvent {
        index: u32,
        role: EventRole,
        event: Option<Event>,
    },
    EnableRing {
        index: u32,
        enable: bool,
    },
}

impl Message {
    /// Descriptors that the message has no use for are closed.
    pub fn parse(code: u32, body: &[u8], fds: Vec<OwnedFd>) -> Result<Self> {
        let request = FrontendReq::try_from(code)
            .map_err(|_| anyhow!("it sent the unknown message {code}"))?;
        Self::parse_body(request, body, fds).with_context(|| format!("it sent a bad {request:?}"))
    }

    fn parse_body(request: FrontendReq, body: &[u8], fds: Vec<OwnedFd>) -> Result<Self> {
        let bare = |message: Self| whole::<VhostUserEmpty>(body).map(|_| message);
        let number = || whole::<VhostUserU64>(body).map(|number| number.value);
        let state = || whole::<VhostUserVringState>(body);
        let one_region = || whole::<VhostUserSingleMemoryRegion>(body).map(|it| region_spec(&it));
        Ok(match request {
            FrontendReq::SET_OWNER => bare(Self::Ignored)?,
            FrontendReq::RESET_OWNER | FrontendReq::RESET_DEVICE => bare(Self::Reset)?,
            FrontendReq::GET_FEATURES => bare(Self::GetFeatures)?,
            FrontendReq::SET_FEATURES => Self::SetFeatures(number()?),
            FrontendReq::GET_PROTOCOL_FEATURES => bare(Self::GetProtocolFeatures)?,
            FrontendReq::SET_PROTOCOL_FEATURES => Self::SetProtocolFeatures(number()?),
            FrontendReq::GET_QUEUE_NUM => bare(Self::GetQueueCount)?,
            FrontendReq::GET_CONFIG => Self::GetConfig(config(body)?),
            // A guest may ask for a write cache, and still gets none.
            FrontendReq::SET_CONFIG => config(body).map(|_| Self::Ignored)?,
            // QEMU sends this to measure a guest's dirty rate, even if the log was never offered.
            FrontendReq::SET_LOG_BASE if fds.is_empty() => Self::Ignored,
            FrontendReq::SET_LOG_BASE => {
                let log = whole::<VhostUserLog>(body)?;
                let spec = LogSpec { size: log.mmap_size, offset: log.mmap_offset };
                Self::SetLog(spec, only(fds)?.into())
            }
            FrontendReq::SET_BACKEND_REQ_FD => {
                let channel = only(fds)?;
                ensure!(!socket::is_listening(&channel)?, "its socket is not connected");
                bare(Self::SetChannel(channel.into()))?
            }
            FrontendReq::GET_MAX_MEM_SLOTS => bare(Self::GetMaxRegions)?,
            FrontendReq::SET_MEM_TABLE => Self::SetMemoryTable(memory_table(body, fds)?),
            FrontendReq::ADD_MEM_REG => Self::AddRegion(one_region()?, only(fds)?.into()),
            FrontendReq::REM_MEM_REG => Self::RemoveRegion(one_region()?),
            FrontendReq::SET_VRING_NUM => {
                let state = state()?;
                Self::SetRingSize { index: state.index, size: state.num }
            }
            FrontendReq::SET_VRING_ADDR => Self::SetRingAddresses(whole(body)?),
            FrontendReq::SET_VRING_BASE => {
                let state = state()?;
                Self::SetRingBase { index: state.index, base: state.num as u16 }
            }
            FrontendReq::GET_VRING_BASE => Self::GetRingBase { index: state()?.index },
            FrontendReq::SET_VRING_KICK => ring_event(EventRole::Kick, number()?, fds)?,
            FrontendReq::SET_VRING_CALL => ring_event(EventRole::Call, number()?, fds)?,
            FrontendReq::SET_VRING_ERR => ring_event(EventRole::Error, number()?, fds)?,
            FrontendReq::SET_VRING_ENABLE => {
                let state = state()?;
                ensure!(state.num <= 1, "it is neither on nor off");
                Self::EnableRing { index: state.index, enable: state.num == 1 }
            }
            _ => bail!("it needs a feature that was not offered"),
        })
    }
}

/// Reads a structure off the front of `bytes`, and returns it with the rest.
fn leading<T: VhostUserMsgValidator>(bytes: &[u8]) -> Result<(T, &[u8])> {
    let (first, rest) = bytes.split_at_checked(size_of::<T>()).context("it is too short")?;
    let mut value = T::zeroed();
    value.as_mut_slice().copy_from_slice(first);
    ensure!(value.is_valid(), "a field is out of range");
    Ok((value, rest))
}

fn whole<T: VhostUserMsgValidator>(bytes: &[u8]) -> Result<T> {
    let (value, rest) = leading(bytes)?;
    ensure!(rest.is_empty(), "it is too long");
    Ok(value)
}

fn only(fds: Vec<OwnedFd>) -> Result<OwnedFd> {
    let count = fds.len();
    let [fd] = fds.try_into().map_err(|_| anyhow!("it has {count} descriptors, and needs one"))?;
    Ok(fd)
}

fn config(body: &[u8]) -> Result<VhostUserConfig> {
    let (config, payload) = leading::<VhostUserConfig>(body)?;
    ensure!(payload.len() == config.size as usize, "its payload has the wrong length");
    Ok(config)
}

fn region_spec(region: &VhostUserMemoryRegion) -> RegionSpec {
    RegionSpec {
        guest_address: region.guest_phys_addr,
        size: region.memory_size,
        user_address: region.user_addr,
        file_offset: region.mmap_offset,
    }
}

fn memory_table(body: &[u8], fds: Vec<OwnedFd>) -> Result<Vec<(RegionSpec, File)>> {
    let (table, mut rest) = leading::<VhostUserMemory>(body)?;
    ensure!(fds.len() == table.num_regions as usize, "it needs a descriptor for each region");
    let mut regions = Vec::new();
    for fd in fds {
        let (region, after) = leading::<VhostUserMemoryRegion>(rest)?;
        regions.push((region_spec(&region), fd.into()));
        rest = after;
    }
    ensure!(rest.is_empty(), "it is too long");
    Ok(regions)
}

fn ring_event(role: EventRole, word: u64, fds: Vec<OwnedFd>) -> Result<Message> {
    let event = if word & NO_EVENT == 0 { Some(Event::adopt(only(fds)?)?) } else { None };
    Ok(Message::SetRingEvent { index: (word & INDEX_BITS) as u32, role, event })
}
