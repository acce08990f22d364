//! Finding ROCr's agents and their memory pools.

use std::ffi::c_void;

use super::api::*;
use crate::device::spec::pci_address;
use crate::device::{self, Class, Error, Info, Result, text_before_nul};

/// A GPU agent with the pool that holds its VRAM.
#[derive(Clone)]
pub struct Gpu {
    pub api: &'static Api,
    pub agent: Agent,
    /// The agent that stands for host memory in a copy.
    pub cpu: Agent,
    pub pool: Pool,
    /// Allocations are a multiple of this.
    pub granule: usize,
    pub info: Info,
}

unsafe extern "C" fn collect<T>(item: T, list: *mut c_void) -> Status {
    // SAFETY: every caller passes a live Vec<T>.
    unsafe { &mut *list.cast::<Vec<T>>() }.push(item);
    HSA_STATUS_SUCCESS
}

/// The first eight bytes of an attribute, and all of it. None is longer than 64 bytes.
fn attribute(query: impl FnOnce(*mut c_void) -> Status) -> Option<(u64, [u8; 64])> {
    #[repr(align(8))]
    struct Value([u8; 64]);
    let mut value = Value([0; 64]);
    if query(value.0.as_mut_ptr().cast()) != HSA_STATUS_SUCCESS {
        return None;
    }
    Some((u64::from_le_bytes(*value.0.first_chunk()?), value.0))
}

fn agent_attribute(api: &Api, agent: Agent, name: u32) -> Option<(u64, [u8; 64])> {
    // SAFETY: the buffer holds any attribute that we ask for.
    attribute(|value| unsafe { (api.hsa_agent_get_info)(agent, name, value) })
}

pub fn agent_number(api: &Api, agent: Agent, name: u32) -> Option<u64> {
    agent_attribute(api, agent, name).map(|(number, _)| number)
}

fn pool_number(api: &Api, pool: Pool, name: u32) -> Option<u64> {
    // SAFETY: the buffer holds any attribute that we ask for.
    attribute(|value| unsafe { (api.hsa_amd_memory_pool_get_info)(pool, name, value) })
        .map(|(number, _)| number)
}

/// The agent's coarse-grained global pool, if we may allocate from it with our alignment.
fn vram_pool(api: &Api, agent: Agent) -> Option<Pool> {
    let mut pools: Vec<Pool> = Vec::new();
    // SAFETY: the callback gets the list that it expects.
    unsafe {
        hsa!(
            api,
            hsa_amd_agent_iterate_memory_pools(agent, collect::<Pool>, (&raw mut pools).cast())
        )
    }
    .ok()?;
    pools.into_iter().find(|&pool| {
        let get = |name| pool_number(api, pool, name).unwrap_or(0);
        get(HSA_AMD_MEMORY_POOL_INFO_SEGMENT) == u64::from(HSA_AMD_SEGMENT_GLOBAL)
            && get(HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS) as u32
                & HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED
                != 0
            && get(HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED) != 0
            && get(HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALIGNMENT) >= device::ALIGNMENT as u64
    })
}

fn describe(api: &'static Api, agent: Agent, cpu: Agent, index: usize) -> Option<Gpu> {
    let pool = vram_pool(api, agent)?;
    let number = |name| agent_number(api, agent, name);
    let total = pool_number(api, pool, HSA_AMD_MEMORY_POOL_INFO_SIZE)?;
    let granule = pool_number(api, pool, HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_GRANULE)?.max(1);
    let largest = pool_number(api, pool, HSA_AMD_MEMORY_POOL_INFO_ALLOC_MAX_SIZE).unwrap_or(total);
    let apu = number(HSA_AGENT_INFO_PROFILE) == Some(HSA_PROFILE_FULL.into())
        || number(HSA_AMD_AGENT_INFO_MEMORY_PROPERTIES)
            .is_some_and(|flags| flags & MEMORY_PROPERTY_APU_MASK != 0);
    let domain = number(HSA_AMD_AGENT_INFO_DOMAIN).unwrap_or(0) as u32;
    let address =
        |id: u64| pci_address(domain, id as u32 >> 8 & 0xff, id as u32 >> 3 & 0x1f, id as u32 & 7);
    let info = Info {
        api: device::Api::Hsa,
        index,
        name: text_before_nul(&agent_attribute(api, agent, HSA_AMD_AGENT_INFO_PRODUCT_NAME)?.1),
        pci: number(HSA_AMD_AGENT_INFO_BDFID).map(address),
        class: if apu { Class::Integrated } else { Class::Discrete },
        total,
        max_allocation: largest - largest % granule,
    };
    Some(Gpu { api, agent, cpu, pool, granule: granule as usize, info })
}

pub fn gpus() -> Result<Vec<Gpu>> {
    let api = Api::get()?;
    super::resets::outlive_resets_if_started();
    let mut agents: Vec<Agent> = Vec::new();
    // SAFETY: the callback gets the list that it expects.
    unsafe { hsa!(api, hsa_iterate_agents(collect::<Agent>, (&raw mut agents).cast())) }?;
    let of_type = |kind: u32| {
        let agents = agents.iter().copied();
        agents.filter(move |&agent| {
            agent_number(api, agent, HSA_AGENT_INFO_DEVICE) == Some(kind.into())
        })
    };
    let cpu = of_type(HSA_DEVICE_TYPE_CPU).next();
    let cpu = cpu.ok_or_else(|| Error::unsupported("ROCr shows no CPU agent"))?;
    let mut gpus = Vec::new();
    for agent in of_type(HSA_DEVICE_TYPE_GPU) {
        gpus.extend(describe(api, agent, cpu, gpus.len()));
    }
    Ok(gpus)
}
