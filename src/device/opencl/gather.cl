// Moves a whole batch between the scratch buffer and the disk's allocations, one work-group a run.
// Everything counts in units of 16 bytes. `gather.rs` writes the table.

#define EACH(F) F(0) F(1) F(2) F(3) F(4) F(5) F(6) F(7) F(8) F(9) F(10) F(11) F(12) F(13) F(14) F(15)
#define PARAMETER(n) , global uint4 *slab##n
#define CHOOSE(n) case n: disk = slab##n; break;

kernel void gather(global uint4 *scratch, uint table EACH(PARAMETER)) {
  uint4 run = scratch[table + get_group_id(1)];
  global uint4 *disk = slab0;
  switch (run.x & 0xff) { EACH(CHOOSE) }
  disk += upsample(run.w, run.z);
  global uint4 *staged = scratch + run.y;
  bool to_disk = run.x & 0x100;
  global uint4 *from = to_disk ? staged : disk, *to = to_disk ? disk : staged;
  for (uint i = get_local_id(0); i < run.x >> 16; i += get_local_size(0)) to[i] = from[i];
}
