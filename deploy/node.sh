# What `ray up` runs on each machine. The commands of cluster.yaml source this file.

STATE=~/.latentserve
export PATH="$STATE/venv/bin:$PATH"
RAY_TMPDIR=/tmp/ray-$(id -un) && export RAY_TMPDIR
export RAY_USAGE_STATS_ENABLED=0 RAY_DEDUP_LOGS=0 RAY_worker_niceness=0
export RAY_enable_autoscaler_v2=0  # With version 2, the workers of a local provider never join.
export RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH=latentserve.cluster.proxy.middleware
# By default each of these wakes ten times a second, and takes a core from a rank for a moment.
export RAY_SERVE_CONTROL_LOOP_INTERVAL_S=0.3 RAY_SERVE_METRICS_EXPORT_INTERVAL_MS=2000
export RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S=0.1  # A dead proxy is replaced after three checks, by default 10 s apart.
export RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S=600 RAY_worker_register_timeout_seconds=600  # For a start on busy cores.
export RAY_raylet_report_resources_period_milliseconds=500
export RAY_memory_monitor_refresh_ms=0  # It would kill a rank whose weights fit, once 95% of the memory is used.
export RAY_gcs_rpc_server_reconnect_timeout_s=20  # How long workers outlive their head.

install_checkout() {
    mkdir -p -m 700 "$STATE" && python3 ~/latentserve/deploy/install.py "$STATE/venv" || return
    # `ray down`, `ray exec` and `ray monitor` look for ray in an interactive shell.
    line='. ~/latentserve/deploy/node.sh'
    grep -qsxF "$line" ~/.bashrc || echo "$line" >>~/.bashrc
    # Without this file in its home, Ray's dashboard asks the cloud metadata addresses where it is.
    [ -e ~/ray_bootstrap_config.yaml ] || echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml
}

# Before `ray start`. Each of Ray's workers opens its logs and sockets to every user, so their parent must be closed.
make_ray_private() {
    mkdir -p -m 700 "$RAY_TMPDIR" && [ -O "$RAY_TMPDIR" ] && [ ! -L "$RAY_TMPDIR" ] && chmod 700 "$RAY_TMPDIR" ||
        { echo "$RAY_TMPDIR is not a folder of this user's; remove it." >&2 && return 1; }
    chmod -f go= ~/.ray/auth_token ~/ray_bootstrap_config.yaml ~/ray_bootstrap_key.pem
    # `ray monitor` reads the logs there.
    mkdir -p "${RAY_TMPDIR%/*}/ray" && ln -sfn "$RAY_TMPDIR/ray/session_latest" "${RAY_TMPDIR%/*}/ray/session_latest"
    return 0
}

from_config() {
    python -c "import json, sys; config = json.load(open(sys.argv[1])); print($1)" ~/ray_bootstrap_config.yaml
}

# All that a running Ray would not take up: the code, the token, the machines, and how they start.
head_stamp() {
    {
        find ~/latentserve/cluster ~/latentserve/workers ~/latentserve/kernels -type f ! -name '*.pyc' | sort | xargs cat
        cat ~/latentserve/deploy/node.sh ~/latentserve/deploy/install.py
        cat ~/latentserve/constraints.txt ~/latentserve/pyproject.toml ~/.ray/auth_token
        from_config 'config | {"head_start_ray_commands": config["head_start_ray_commands"][:-1]}'
    } | sha256sum
}

ray_is_running() { timeout 20 ray health-check --address 127.0.0.1:6379 >/dev/null 2>&1; }
head_is_current() { [ "$(head_stamp)" = "$(cat "$STATE/stamp" 2>/dev/null)" ] && ray_is_running; }
mark_head_current() { head_stamp >"$STATE/stamp"; }
retire() { ! ray_is_running || latentserve stop; }

serve_on_cluster() {
    [ -s "$STATE/api_key" ] || (umask 077 && python -c 'import secrets; print(secrets.token_urlsafe())' >"$STATE/api_key")
    nodes=$(from_config '1 + sum(kind.get("min_workers", 0) for kind in config["available_node_types"].values())')
    # As variables, so that the flags in cluster.yaml can beat them.
    LATENTSERVE_API_KEY=$(cat "$STATE/api_key") LATENTSERVE_ADDRESS=auto LATENTSERVE_HOST=0.0.0.0 \
        LATENTSERVE_NODES=$nodes latentserve serve --detach "$@" &&
        echo "The API key is in $STATE/api_key on the head."
}
