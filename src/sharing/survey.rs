//! Where the disks' pieces are, and which of them should move.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result};
use itertools::Itertools;

use crate::device::{Spec, catalog};
use crate::store::pieces::{self, Pieces};
use crate::store::{Cache, LivePiece, Placement, Report};
use crate::sys::host;
use crate::text::size::MIB;

/// The most that moves between two looks at a card. A `park` or a restart may wait for that much.
const BATCH: u64 = 512 * MIB;

/// A disk's data or a cache, as one of the users of the cards.
pub struct Tenant<'a> {
    pub name: &'a str,
    pub pieces: &'a Pieces,
    /// The cache that has those pieces, if one does.
    pub cache: Option<&'a Cache>,
    /// A park request covers it, so its data does not return.
    pub has_park_request: bool,
    /// That request has named a place, so the data stays there.
    pub has_named_place: bool,
}

pub struct TenantPiece {
    /// A position among the tenants.
    tenant: usize,
    pub piece: LivePiece,
}

pub fn bytes<'a>(entries: impl IntoIterator<Item = &'a TenantPiece>) -> u64 {
    entries.into_iter().map(|it| it.piece.len).sum()
}

/// What belongs on one card.
#[derive(Default)]
pub struct Holdings {
    pub devices: Vec<Spec>,
    /// The caches' pieces first, and then the coldest.
    pub on_card: Vec<TenantPiece>,
    /// Hottest first.
    pub parked: Vec<TenantPiece>,
    /// Whether a thin or compressed disk would grow on the card.
    pub has_target: bool,
    /// Whether one would, if we had not left the card.
    pub has_parked_target: bool,
}

impl Holdings {
    pub fn has_left(&self) -> bool {
        self.on_card.is_empty() && !self.has_target
    }

    /// The caches' coldest pieces, until they make `len` bytes.
    pub fn to_drop(&self, len: u64) -> Vec<&TenantPiece> {
        first_to_cover(self.on_card.iter().filter(|it| it.piece.is_cache), len)
    }

    /// The coldest pieces, until they make `excess` bytes.
    pub fn to_park(&self, excess: u64) -> Vec<&TenantPiece> {
        // Dropping is quick, so caches need no batches. No data moves until the caches are empty.
        let cached = self.to_drop(excess);
        let coldest = || first_to_cover(&self.on_card, excess.min(BATCH));
        let chosen = if cached.is_empty() { coldest() } else { cached };
        // Pieces that were allocated in bulk free their memory only together, so all of a disk's
        // leave. Those that fit will return.
        let in_bulk =
            chosen.iter().filter(|it| it.piece.is_in_bulk).map(|it| it.tenant).collect_vec();
        let others = self.on_card[chosen.len()..].iter();
        let along = others.filter(|it| it.piece.is_in_bulk && in_bulk.contains(&it.tenant));
        chosen.into_iter().chain(along).collect()
    }

    /// The hottest pieces that fit in `spare` bytes. Beyond the first, they take only half of that,
    /// since another daemon may be counting on the same memory.
    pub fn to_return(&self, spare: u64) -> Vec<&TenantPiece> {
        let fitting = self.parked.iter().filter(|it| it.piece.len <= spare);
        let first = fitting.clone().next().map_or(0, |it| it.piece.len);
        first_within(fitting, (spare / 2).min(BATCH).max(first))
    }

    /// Cold pieces on the card, and much hotter parked ones that fit in their place.
    pub fn to_exchange(&self) -> (Vec<&TenantPiece>, Vec<&TenantPiece>) {
        let (mut leaving, mut arriving) = (Vec::new(), Vec::new());
        let (mut freed, mut needed) = (0, 0);
        for hot in &self.parked {
            needed += hot.piece.len;
            let next = &self.on_card[leaving.len()..];
            let cold = first_to_cover(next, needed.saturating_sub(freed));
            freed += bytes(cold.iter().copied());
            let pays = |it: &&TenantPiece| {
                hot.piece.heat.is_much_hotter_than(it.piece.heat) && !it.piece.is_in_bulk
            };
            if needed > freed.min(BATCH) || !hot.piece.heat.is_busy || !cold.iter().all(pays) {
                break;
            }
            leaving.extend(cold);
            arriving.push(hot);
        }
        (leaving, arriving)
    }
}

/// The first entries, until they make `len` bytes or more.
fn first_to_cover<'a>(
    entries: impl IntoIterator<Item = &'a TenantPiece>,
    len: u64,
) -> Vec<&'a TenantPiece> {
    let mut taken = 0;
    let is_needed = |it: &&TenantPiece| {
        taken += it.piece.len;
        taken - it.piece.len < len
    };
    entries.into_iter().take_while(is_needed).collect()
}

/// The first entries, as far as they make no more than `len` bytes.
fn first_within<'a>(
    entries: impl IntoIterator<Item = &'a TenantPiece>,
    len: u64,
) -> Vec<&'a TenantPiece> {
    let mut taken = 0;
    let fits = |it: &&TenantPiece| {
        taken += it.piece.len;
        taken <= len
    };
    entries.into_iter().take_while(fits).collect()
}

pub struct Survey<'a> {
    tenants: &'a [Tenant<'a>],
    /// By the card's name. A card whose disks are all parked on request is not among them.
    pub cards: BTreeMap<String, Holdings>,
    /// The parked pieces of the disks that have a park request.
    on_request: Vec<TenantPiece>,
}

impl<'a> Survey<'a> {
    pub fn of(tenants: &'a [Tenant<'a>]) -> Self {
        let mut survey = Self { tenants, cards: BTreeMap::new(), on_request: Vec::new() };
        for (position, tenant) in tenants.iter().enumerate() {
            // Of pieces that are equally cold, those at a disk's end are the least likely in use.
            for piece in tenant.pieces.live_pieces().into_iter().rev() {
                survey.add(TenantPiece { tenant: position, piece });
            }
            for target in tenant.pieces.target_placements() {
                let is_parked = target.parked_from.is_some();
                if target.own_device().is_gpu() && !(is_parked && tenant.has_park_request) {
                    let holdings = survey.holdings_of(target.own_device());
                    holdings.has_target |= !is_parked;
                    holdings.has_parked_target |= is_parked;
                }
            }
        }
        for Holdings { on_card, parked, .. } in survey.cards.values_mut() {
            on_card.sort_by(colder_first);
            parked.sort_by(colder_first);
            parked.reverse();
        }
        survey
    }

    fn add(&mut self, entry: TenantPiece) {
        let placement = &entry.piece.placement;
        let (home, is_parked) = (placement.own_device().clone(), placement.parked_from.is_some());
        match (home.is_gpu(), is_parked) {
            (false, _) => {}
            (true, false) => self.holdings_of(&home).on_card.push(entry),
            (true, true) if self.tenants[entry.tenant].has_park_request => {
                self.on_request.push(entry)
            }
            (true, true) => self.holdings_of(&home).parked.push(entry),
        }
    }

    fn holdings_of(&mut self, device: &Spec) -> &mut Holdings {
        let holdings = self.cards.entry(catalog::card_of(device)).or_default();
        if !holdings.devices.contains(device) {
            holdings.devices.push(device.clone());
        }
        holdings
    }

    /// The parked pieces that the daemon may move between RAM and its state folder, coldest first.
    fn in_default_place(&self) -> Vec<&TenantPiece> {
        let parked = self.cards.values().flat_map(|it| &it.parked).chain(&self.on_request);
        let ours = parked.filter(|it| !self.tenants[it.tenant].has_named_place);
        ours.sorted_by(|one, other| colder_first(one, other)).collect()
    }

    /// The coldest pieces in RAM, until they make up for the host's shortage.
    pub fn to_demote(&self) -> Vec<&TenantPiece> {
        let mut in_ram = self.in_default_place();
        in_ram.retain(|it| it.piece.placement.device == Spec::RAM);
        let shortage = if in_ram.is_empty() { 0 } else { host::memory_shortage() };
        first_to_cover(in_ram, shortage.min(BATCH))
    }

    /// The hottest of the busy pieces in files, as far as the host has RAM to spare for them.
    pub fn to_promote(&self) -> Vec<&TenantPiece> {
        let mut busy = self.in_default_place();
        busy.retain(|it| it.piece.placement.device != Spec::RAM && it.piece.heat.is_busy);
        let spare = if busy.is_empty() { 0 } else { host::spare_memory() };
        first_within(busy.into_iter().rev(), spare.min(BATCH))
    }

    /// Parks the pieces on `place`, or without one brings them back. Returns the bytes moved. A
    /// cache's pieces are dropped instead.
    pub fn move_to(
        &self,
        entries: &[&TenantPiece],
        place: Option<&Spec>,
        report: Report,
    ) -> Result<u64> {
        let mut moved = 0;
        for (tenant, entries) in entries.iter().into_group_map_by(|it| it.tenant) {
            let Tenant { name, pieces, cache, .. } = self.tenants[tenant];
            if let Some(cache) = cache {
                let indexes: HashSet<_> = entries.iter().map(|it| it.piece.index).collect();
                cache.make_way(|index, _| indexes.contains(&index));
                continue;
            }
            let goal = |piece: &LivePiece| {
                let home = piece.placement.own_device().clone();
                match place {
                    Some(place) => Placement { device: place.clone(), parked_from: Some(home) },
                    None => home.into(),
                }
            };
            let chosen = entries.iter().map(|it| (&it.piece, goal(&it.piece))).collect_vec();
            moved +=
                pieces::move_chosen(pieces, &chosen, report).with_context(|| name.to_owned())?;
        }
        Ok(moved)
    }

    /// Has the disks grow in the parking place, where they would on a device that `is_left`. True
    /// if that has changed anything.
    pub fn park_targets(&self, is_left: impl Fn(&Spec) -> bool) -> Result<bool> {
        let parked = |at: &Placement| Placement {
            device: Spec::PARKING_PLACE,
            parked_from: Some(at.device.clone()),
        };
        retarget(self.tenants.iter(), &|at| is_left(&at.device).then(|| parked(at)))
    }

    /// Undoes that for the disks that have no park request.
    pub fn unpark_targets(&self, is_back: impl Fn(&Spec) -> bool) -> Result<bool> {
        let tenants = self.tenants.iter().filter(|it| !it.has_park_request);
        retarget(tenants, &|at| at.parked_from.clone().filter(&is_back).map(Placement::from))
    }
}

fn retarget<'a>(
    tenants: impl Iterator<Item = &'a Tenant<'a>>,
    rule: &dyn Fn(&Placement) -> Option<Placement>,
) -> Result<bool> {
    let mut has_changed = false;
    for Tenant { name, pieces, cache, .. } in tenants {
        let outcome =
            cache.map_or_else(|| pieces::retarget(pieces, rule), |cache| cache.retarget(rule));
        has_changed |= outcome.with_context(|| name.to_string())?;
    }
    Ok(has_changed)
}

fn colder_first(one: &TenantPiece, other: &TenantPiece) -> std::cmp::Ordering {
    let (one, other) = (&one.piece, &other.piece);
    other.is_cache.cmp(&one.is_cache).then(one.heat.density.total_cmp(&other.heat.density))
}
