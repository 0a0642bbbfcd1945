"""The Nsight Compute metrics that a diagnosis reads, each under a short name."""

_OF_ELAPSED = ".avg.pct_of_peak_sustained_elapsed"
_OF_ACTIVE = ".avg.pct_of_peak_sustained_active"

STALLS = {
    "long_scoreboard": "waiting for loads from global or local memory",
    "short_scoreboard": "waiting for shared memory or a slow arithmetic unit",
    "lg_throttle": "the queue of global accesses is full",
    "mio_throttle": "the queue of shared-memory accesses is full",
    "tex_throttle": "the queue for textures and fp64 is full",
    "math_pipe_throttle": "an arithmetic unit is busy",
    "barrier": "waiting for other warps at a barrier",
    "wait": "waiting for the instruction before",
    "branch_resolving": "waiting for a branch's target",
    "gmma": "waiting for the tensor cores",
}

# Counted by the chip, so they differ from one to the next.
CHIP_METRICS = {
    "duration": "gpu__time_duration.sum",  # weighs a candidate's launches against each other; never a score
    "compute": "sm__throughput" + _OF_ELAPSED,
    "memory": "gpu__compute_memory_throughput" + _OF_ELAPSED,
    "dram": "gpu__dram_throughput" + _OF_ELAPSED,
    "l2": "lts__throughput" + _OF_ELAPSED,
    "l1": "l1tex__throughput" + _OF_ACTIVE,
    "bytes_read": "dram__bytes_read.sum",
    "bytes_written": "dram__bytes_write.sum",
    "l1_hits": "l1tex__t_sector_hit_rate.pct",
    "l2_hits": "lts__t_sector_hit_rate.pct",
    "fma": "sm__pipe_fma_cycles_active" + _OF_ACTIVE,
    "alu": "sm__pipe_alu_cycles_active" + _OF_ACTIVE,
    "fp64": "sm__pipe_fp64_cycles_active" + _OF_ACTIVE,
    "tensor": "sm__pipe_tensor_cycles_active" + _OF_ACTIVE,
    "special": "sm__inst_executed_pipe_xu" + _OF_ACTIVE,
    "occupancy": "sm__warps_active" + _OF_ACTIVE,
    "instructions": "smsp__inst_executed.sum",
    "lanes": "smsp__thread_inst_executed_per_inst_executed.ratio",
    "local_loads": "smsp__sass_inst_executed_op_local_ld.sum",
    "local_stores": "smsp__sass_inst_executed_op_local_st.sum",
    "cycles_per_issue": "smsp__average_warp_latency_per_inst_issued.ratio",
    **{stall: f"smsp__average_warps_issue_stalled_{stall}_per_issue_active.ratio" for stall in STALLS},
}

# Worked out by the tool itself, alike for every chip.
TOOL_METRICS = {
    "blocks": "launch__grid_size",
    "threads": "launch__block_size",
    "registers": "launch__registers_per_thread",
    "multiprocessors": "device__attribute_multiprocessor_count",
    "most_occupancy": "sm__maximum_warps_per_active_cycle_pct",
    "limit_by_warps": "launch__occupancy_limit_warps",
    "limit_by_blocks": "launch__occupancy_limit_blocks",
    "limit_by_registers": "launch__occupancy_limit_registers",
    "limit_by_shared_memory": "launch__occupancy_limit_shared_mem",
    "sectors": "memory_l2_theoretical_sectors_global",
    "ideal_sectors": "memory_l2_theoretical_sectors_global_ideal",
    "wavefronts": "memory_l1_wavefronts_shared",
    "ideal_wavefronts": "memory_l1_wavefronts_shared_ideal",
}

METRICS = CHIP_METRICS | TOOL_METRICS
