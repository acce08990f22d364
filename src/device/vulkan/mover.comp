// Moves a whole batch of scattered runs, one work-group each. `batch.rs` writes the table.
#version 450
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require

layout(local_size_x = 128) in;

struct Run {
  uvec2 from;
  uvec2 to;
  uint units;  // of 16 bytes
};

layout(buffer_reference, std430, buffer_reference_align = 8) readonly buffer Table { Run runs[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) coherent buffer Data { uvec4 at[]; };
layout(push_constant) uniform Batch { Table table; };

shared Run run;

void main() {
  // The table is across the bus, so one invocation fetches the entry for all.
  if (gl_LocalInvocationIndex == 0) run = table.runs[gl_WorkGroupID.x];
  barrier();
  Data from = Data(run.from), to = Data(run.to);
  uint units = run.units;
  // Two loads in flight cover a page in one round trip.
  for (uint i = gl_LocalInvocationIndex; i < units; i += 256) {
    bool both = i + 128 < units;
    uvec4 first = from.at[i], second = uvec4(0);
    if (both) second = from.at[i + 128];
    to.at[i] = first;
    if (both) to.at[i + 128] = second;
  }
}
