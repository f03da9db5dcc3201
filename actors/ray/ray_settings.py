"""Ray's settings, as environment variables.

They must be in place before Ray is imported.
"""

_FOREVER = str(10 * 365 * 86400)
_SLOW_START_S = 300

COMMON = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or workers would start through `uv run`
    "RAY_COLOR_PREFIX": "0",  # commands escape control codes, and so would show Ray's colours
    "RAY_DEDUP_LOGS": "0",  # or Ray would hide a worker's lines that differ only in their numbers
    "RAY_worker_niceness": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # Ray must not pick a replica to kill
    # A late answer to a health check must not cost a node its actors. jetray judges by its links.
    "RAY_health_check_failure_threshold": "1000000000",
    # On a busy machine a process may take minutes to start. Killing it would only add to the load.
    "RAY_worker_register_timeout_seconds": str(_SLOW_START_S),
    "RAY_agent_register_timeout_ms": str(1000 * _SLOW_START_S),
    # What an idle process would otherwise spend on reporting to a dashboard.
    "RAY_worker_num_grpc_internal_threads": "1",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
    "RAY_start_python_gc_manager_thread": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_debug_dump_period_milliseconds": "0",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "-1",
    "RAY_local_fs_monitor_interval_ms": "10000",
    "RAY_gcs_create_actor_retry_interval_ms": "50",
    "OMP_NUM_THREADS": "1",
    # Or glibc hands each large frame back to the kernel, and the next one faults its pages in anew.
    "MALLOC_MMAP_THRESHOLD_": str(16 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
}

# For a Ray that one `jetray up` has to itself.
LOCAL = COMMON | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which listens on loopback only
    "RAY_gcs_server_port_wait_time_s": str(_SLOW_START_S),
    "RAY_gcs_rpc_server_connect_timeout_s": "60",
    "RAY_raylet_client_num_connect_attempts": "60",
}

# For the hosts of `ray up`, whose actors must outlive the head.
HOSTS = COMMON | {"RAY_gcs_rpc_server_reconnect_timeout_s": _FOREVER}

HEAD = {
    "RAY_gcs_storage": "rocksdb",  # so that a restarted head takes over the same actors
    "RAY_enable_autoscaler_v2": "0",  # which launches no workers from a list of addresses
    "AUTOSCALER_HEARTBEAT_TIMEOUT_S": "10",  # before Ray is started on a host that has none
}
