//! Taking over a disk's memory from an earlier release.

use std::sync::Arc;

use anyhow::Result;

use crate::records::{RecordStore, Records};
use crate::store::Store;
use crate::transfer::Pool;

/// Takes over the store in `records`, whichever release has written them. It writes nothing.
pub fn restore(
    records: &mut Records,
    pool: &Arc<Pool>,
    record_store: RecordStore,
) -> Result<Store> {
    Store::restore(records, pool, record_store)
}

/// Does the writing that [`restore`] has left. Call it once there is no way back to the older binary.
pub fn finish_takeover(store: &Store) -> Result<()> {
    store.finish_takeover()
}
