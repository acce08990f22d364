//! Where new memory comes from: the targets, the memory limit, the spill and preallocated files.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::config::{Destination, cannot_preallocate, check_room};
use super::descriptors::check_descriptors;
use super::layout::Section;
use super::memory::Location;
use super::records::{
    LISTED_SECTIONS, PIECES, PREALLOCATIONS, Placement, PreallocationRecord, SECTIONS, STORE,
    SectionRole, put_export,
};
use super::table::{Maintenance, Pieces};
use super::targets::{GrowthTarget, Preallocation, Targets};
use crate::device::Spec;
use crate::text::size::{GIB, Size};
use crate::transfer::{Allocation, Claim, OpenDevice, PieceContents};

const RELEASED: &str = "the disk has been released";
/// Caches leave an eighth of a device free, up to this much.
const MOST_LEFT_BY_CACHES: u64 = 4 * GIB;

impl Pieces {
    /// Where the last piece of a column is, among the sections of one role.
    pub(super) fn last_destination(&self, role: SectionRole, column: usize) -> Result<Destination> {
        let sections = self.sections.iter().filter(|section| section.record.role == role);
        let last = sections.filter_map(|section| section.indexes_of(column).last()).last();
        let location = last.and_then(|index| self.location(index)).context(RELEASED)?;
        Destination::open(location.placement.clone(), &self.pool)
    }

    /// Where a new section would get its memory: at the targets, or else where each column ends.
    pub fn destinations(&self) -> Result<Vec<Destination>> {
        if !self.is_thin {
            let columns = 0..self.sections.first.record.columns.len();
            return columns
                .map(|column| self.last_destination(SectionRole::Columns, column))
                .collect();
        }
        let placements = self.targets.lock().placements();
        placements.into_iter().map(|placement| Destination::open(placement, &self.pool)).collect()
    }

    /// Appends a section. Its pieces get memory at `allocate_in` if that is given.
    ///
    /// The pieces are recorded first, and one more record then takes the section in. A kill in
    /// between leaves the old size, and records of blank pieces that the next process deletes.
    pub fn append(
        &self,
        maintenance: &Maintenance<'_>,
        section: Section,
        allocate_in: Option<&[Destination]>,
    ) -> Result<()> {
        let indexes = section.indexes();
        let append = || {
            if let Some(destinations) = allocate_in {
                self.allocate_section(&section, destinations)?;
            } else if let Some(folder) = self.preallocation_folder() {
                self.preallocate(&section, &self.pool.open(&folder)?)?;
            }
            // The lock keeps anything from writing a record that lacks this section meanwhile.
            let targets = self.targets.lock();
            let position = self.sections.count();
            if position < LISTED_SECTIONS {
                let mut record = self.describe(&targets);
                record.later_sections.push(section.record.clone());
                self.record_store.put(STORE, &record, None)?;
            } else {
                self.record_store.put(&format!("{SECTIONS}/{position}"), &section.record, None)?;
            }
            self.sections.append(section);
            anyhow::Ok(())
        };
        append().inspect_err(|_| {
            self.strays.lock().extend(indexes);
            // What cannot be deleted now stays listed, and harms nothing.
            let _ = self.delete_strays(maintenance);
        })
    }

    /// Deletes the records of pieces that a resize made and the store never took in.
    pub fn delete_strays(&self, _: &Maintenance<'_>) -> Result<()> {
        let mut strays = self.strays.lock();
        // A later resize has replaced those that are part of the store by now.
        strays.retain(|&index| index >= self.sections.piece_count());
        while let Some(&index) = strays.last() {
            self.record_store.delete(&format!("{PIECES}/{index}"))?;
            if self.preallocations.lock().contains_key(&index) {
                self.record_store.delete(&format!("{PREALLOCATIONS}/{index}"))?;
                self.preallocations.lock().remove(&index);
            }
            self.displaced_pages.discard(index);
            strays.pop();
        }
        Ok(())
    }

    /// Gives every piece of a new section blank memory, at the destination of its column. Those for
    /// which a card's budget has no room start parked.
    pub fn allocate_section(&self, section: &Section, destinations: &[Destination]) -> Result<()> {
        let columns = destinations.iter().zip(section.record.columns.iter().copied());
        let mut needs = Vec::new();
        for (to, len) in columns.clone() {
            let granted = self.claim(&to.placement, len).map_or(0, |claim| claim.granted);
            needs.push((to.device.clone(), granted));
        }
        check_room(&self.pool, &needs)?;
        let placed: u64 = needs.iter().map(|(_, len)| len).sum();
        self.pool.check_parking_room(section.size - placed)?;
        for (column, (to, len)) in columns.enumerate().filter(|(_, (_, len))| *len > 0) {
            self.allocate_column(section, column, to)
                .with_context(|| format!("cannot allocate {} on {}", Size(len), to.device.spec))?;
        }
        Ok(())
    }

    fn allocate_column(&self, section: &Section, column: usize, to: &Destination) -> Result<()> {
        let indexes = section.indexes_of(column);
        if self.outlives_process(&to.device) {
            check_descriptors(indexes.len())?;
        }
        let claim = self.claim(&to.placement, section.record.columns[column]);
        let mut granted = claim.as_ref().map_or(0, |claim| claim.granted as usize);
        let mut lens = indexes.clone().map(|index| section.piece_len(index)).collect_vec();
        let fits = |len: &&usize| granted.checked_sub(**len).map(|left| granted = left).is_some();
        let parked_lens = lens.split_off(lens.iter().take_while(fits).count());
        let placed = self.allocate_each(&to.device, &lens)?;
        drop(claim);
        let placed = placed.into_iter().map(|allocation| Ok((allocation, to.placement.clone())));
        let parked = parked_lens.into_iter().map(|len| {
            match self.allocate_parked(len as u64, &to.placement, PieceContents::Blank) {
                Err(_) if !to.device.spec.is_gpu() => {
                    Ok((Allocation::allocate_one(&to.device, len)?, to.placement.clone()))
                }
                outcome => outcome,
            }
        });
        for (index, next) in indexes.zip(placed.chain(parked)) {
            let (allocation, placement) = next?;
            section.piece(index).fill(self.commit_blank(index, allocation, &placement)?);
        }
        Ok(())
    }

    /// Claims up to `len` bytes at `placement`. `None` for RAM that is part of the daemon's parking
    /// place, which sees for itself that the host keeps enough free.
    fn claim(&self, placement: &Placement, len: u64) -> Option<Claim<'_>> {
        let is_parked_in_ram = placement.parked_from.is_some() && placement.device == Spec::RAM;
        let parks_in_ram = !matches!(*self.pool.budget.park_to.lock(), Some(Spec::File(_)));
        (!(is_parked_in_ram && parks_in_ram)).then(|| self.pool.claim(&placement.device, len))
    }

    /// Blank memory in the daemon's parking place, for a piece that belongs at `home`.
    pub(super) fn allocate_parked(
        &self,
        len: u64,
        home: &Placement,
        contents: PieceContents,
    ) -> Result<(Allocation, Placement)> {
        let allocation = self.pool.allocate_parked(len, contents)?;
        let device = allocation.device.spec.clone();
        Ok((allocation, Placement { device, parked_from: Some(home.own_device().clone()) }))
    }

    /// Gives each piece of a new section a [`Preallocation`] in `folder`.
    pub fn preallocate(&self, section: &Section, folder: &Arc<OpenDevice>) -> Result<()> {
        let preallocate = || {
            check_room(&self.pool, &[(folder.clone(), section.size)])?;
            // Each has a descriptor in both processes. That also covers a piece that uses it.
            check_descriptors(2 * section.indexes().len())?;
            for index in section.indexes() {
                let mut allocation = Allocation::allocate_one(folder, section.piece_len(index))?;
                let file = allocation.export()?.context("the file cannot be kept")?;
                let record = PreallocationRecord { folder: folder.spec.clone() };
                let key = format!("{PREALLOCATIONS}/{index}");
                put_export(&self.record_store, &key, &record, Some(&file))?;
                let new = Preallocation::new(record.folder, file, Some(folder.clone()));
                self.preallocations.lock().insert(index, new);
            }
            anyhow::Ok(())
        };
        preallocate().with_context(|| cannot_preallocate(section.size, &folder.spec))
    }

    fn preallocation_folder(&self) -> Option<Spec> {
        Some(self.preallocations.lock().values().next()?.folder.clone())
    }

    /// Whether [`Self::grow`] could ever find no room.
    pub fn can_run_out(&self) -> bool {
        let count = self.sections.piece_count();
        self.is_thin && self.preallocations.lock().range(..count).count() < count
    }

    /// Zeroes the preallocated file of an empty piece. The file may still hold what the piece had
    /// when it was moved away or wiped.
    pub(super) fn blank_preallocation(&self, index: usize) -> Result<Allocation> {
        let all = self.preallocations.lock();
        let found = all.get(&index).context("the piece has no room set aside")?;
        let (folder, file) = (found.folder.clone(), found.file.try_clone()?);
        drop(all);
        let device = self.pool.open_stored(&folder)?;
        let allocation = Allocation::import(&device, file, self.piece_len(index) as usize)?;
        allocation.zero_front(allocation.len).context(folder)?;
        Ok(allocation)
    }

    /// Gives a piece memory if it is empty, wherever its section's role allows and there is room.
    pub fn grow(&self, index: usize) -> Result<()> {
        let mut targets = self.targets.lock();
        if self.location(index).is_some() {
            // Another queue was first.
            return Ok(());
        }
        let location = match self.role_of(index) {
            SectionRole::Columns if self.is_cache => self.place_in_spare_room(&mut targets, index),
            SectionRole::Columns => self.place_in_column(&mut targets, index),
            SectionRole::Spill | SectionRole::PreallocatedSpill => {
                self.place_at(targets.spill.as_mut(), index).or_else(|error| {
                    self.place_as_last_resort(targets.spill.as_ref(), index).ok_or(error)
                })
            }
            SectionRole::Overflow => {
                self.place_at(Some(&mut GrowthTarget::open(&Spec::RAM.into(), &self.pool)), index)
            }
        };
        self.piece(index).fill(location?);
        Ok(())
    }

    /// Tries the column's device, the spill and the piece's preallocated file, in that order.
    fn place_in_column(&self, targets: &mut Targets, index: usize) -> Result<Location> {
        let folder = self.preallocation_folder();
        let (column, _) = self.sections.of(index).position(index);
        let checked = self.check_limit(targets, folder.as_ref(), index);
        let is_within_limit = checked.is_ok();
        let mut outcome =
            checked.and_then(|()| self.place_at(targets.columns.get_mut(column), index));
        // Where the spill has sections of its own, only their pieces go there.
        let is_for_spill = |it: &Section| {
            matches!(it.record.role, SectionRole::Spill | SectionRole::PreallocatedSpill)
        };
        if outcome.is_ok() || self.sections.iter().any(is_for_spill) {
            return outcome;
        }
        if let Some(spill) = &mut targets.spill
            && folder.as_ref() != Some(&spill.placement.device)
        {
            outcome = self.place_at(Some(spill), index);
        }
        if outcome.is_err() && folder.is_some() {
            let allocation = self.blank_preallocation(index)?;
            let placement = allocation.device.spec.clone().into();
            outcome = self.commit_blank(index, allocation, &placement);
        }
        let own = targets.columns.get(column).filter(|_| is_within_limit);
        let last_resort = |target| self.place_as_last_resort(target, index);
        let spill = targets.spill.as_ref();
        outcome.or_else(|error| last_resort(own).or_else(|| last_resort(spill)).ok_or(error))
    }

    /// Fails unless the memory limit leaves room for piece `index`. Pieces that have spilled, or
    /// are in the preallocation's `folder`, do not count. Parking does not change which ones do.
    fn check_limit(&self, targets: &Targets, folder: Option<&Spec>, index: usize) -> Result<()> {
        let Some(limit) = *self.memory_limit.lock() else { return Ok(()) };
        let counts = |(index, location): &(usize, Arc<Location>)| {
            let device = location.placement.own_device();
            let is_there = |target: &GrowthTarget| target.placement.own_device() == device;
            let is_in_spill = targets.spill.iter().any(is_there) || folder == Some(device);
            self.role_of(*index) == SectionRole::Columns
                && (!is_in_spill || targets.columns.iter().any(is_there))
        };
        let used: u64 = self.locations().filter(counts).map(|it| self.piece_len(it.0)).sum();
        ensure!(
            used + self.piece_len(index) <= limit,
            "the disk has reached its memory limit of {}: raise that, or give it a --spill",
            Size(limit)
        );
        Ok(())
    }

    /// A cache takes only what nothing else is likely to want, and is never parked.
    fn place_in_spare_room(&self, targets: &mut Targets, index: usize) -> Result<Location> {
        let (column, _) = self.sections.of(index).position(index);
        let target = targets.columns.get_mut(column).context(RELEASED)?;
        ensure!(target.placement.parked_from.is_none(), "the disk is parked");
        let (device, len) = (target.device(&self.pool)?, self.piece_len(index));
        let claim = self.pool.claim(&device.spec, len);
        let left_alone = (device.info.total / 8).min(MOST_LEFT_BY_CACHES);
        let has_room = device.free_memory().is_none_or(|free| free >= len + left_alone);
        ensure!(has_room && claim.granted == len, "{} has no room to spare", device.spec);
        self.commit_blank(index, self.allocate(&device, index)?, &target.placement)
    }

    fn place_at(&self, target: Option<&mut GrowthTarget>, index: usize) -> Result<Location> {
        let target = target.context(RELEASED)?;
        let (device, placement) = (target.device(&self.pool)?, &target.placement);
        if self.outlives_process(&device) {
            check_descriptors(1)?;
        }
        let len = self.piece_len(index);
        let claim = self.claim(placement, len);
        if claim.as_ref().is_some_and(|claim| claim.granted == len) {
            match self.allocate(&device, index) {
                // A queue cannot wait for a cache to be emptied, so the piece returns after that.
                Err(_) if !self.pool.budget.caches_on(&device.spec).is_empty() => {}
                allocation => return self.commit_blank(index, allocation?, placement),
            }
        }
        let (allocation, parked) = self.allocate_parked(len, placement, PieceContents::Data)?;
        self.commit_blank(index, allocation, &parked)
    }

    /// For a piece that has found no room because it was to be parked. It is better to exceed the
    /// card's budget, or to leave the host short of RAM, than to fail a write. A card that
    /// is parked from is never used, since the host may be about to sleep.
    fn place_as_last_resort(
        &self,
        target: Option<&GrowthTarget>,
        index: usize,
    ) -> Option<Location> {
        let mut placement = target?.placement.clone();
        if placement.parked_from.is_some() {
            placement.device = Spec::RAM;
        } else if self.pool.budget_left_on(&placement.device) >= self.piece_len(index) {
            return None;
        }
        let device = self.pool.open_stored(&placement.device).ok()?;
        check_descriptors(self.outlives_process(&device).into()).ok()?;
        self.commit_blank(index, self.allocate(&device, index).ok()?, &placement).ok()
    }
}
