# `serve deploy deploy/serve.yaml`, on a Ray whose nodes have latentserve installed.
# Before `ray start`, run `echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml` on the head and export
# RAY_USAGE_STATS_ENABLED=0. Otherwise Ray asks the cloud metadata addresses where it is, and reports its use.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # Any other needs a key: set LATENTSERVE_API_KEY where `ray start` runs.
  port: 8000
applications:
  - name: latentserve
    import_path: latentserve.cluster.app:build
    args:  # The settings, as in a --config file.
      model: deepseek-ai/DeepSeek-V2-Lite-Chat
      # The store is on the head, in ~/.local/share/latentserve. If that disk does not last, give data-dir or database-url.
