# `serve deploy deploy/serve.yaml`, on a Ray whose nodes have latentserve installed.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # Any other needs a key: set LATENTSERVE_API_KEY where `ray start` runs.
  port: 8000
applications:
  - name: latentserve
    import_path: latentserve.cluster.app:build
    args:  # The settings, as in a --config file.
      model: deepseek-ai/DeepSeek-V2-Lite-Chat
