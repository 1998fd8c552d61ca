"""Small checkpoints whose drafts are often right."""

import json

import tiny
import torch
from engines import generate
from published import publish
from safetensors.torch import load_file, save_file

from latentserve.workers.sampling.placeholders import fill_in

QUIET = 0.25  # Of what each block adds. The next token then depends mostly on the last, as far as a drafter can tell.


def write_predicting(name, folder, changes=None, **sizes):
    """With one more layer, stored as DeepSeek stores its MTP layer. `changes` are as for `publish`."""
    layers = (tiny.COMMON | tiny.CONFIGS[name][1])["num_hidden_layers"]
    longer = {"num_hidden_layers": layers + 1}
    if kinds := tiny.CONFIGS[name][1].get("indexer_types"):
        longer["indexer_types"] = [*kinds, "full"]
    tiny.random_model(name, **longer | sizes).save_pretrained(folder / "plain")
    tensors = quietened(load_file(folder / "plain/model.safetensors"))
    as_mtp_layer(folder / "plain", tensors, mtp_weights(tensors["model.norm.weight"]))
    publish(folder / "plain", folder, changes or {}, keep_source=False)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def write_predicting_hybrid(folder):
    """GLM-5.3-Flash, with a copy of its first sparse layer as the MTP layer. That has a fixed state of its own."""
    tensors = quietened(load_file(tiny.write("glm5-next", folder) / "model.safetensors"))
    sparse = {key: each for key, each in tensors.items() if ".layers.1." in key and "hc" not in key}
    tensors |= {key.replace(".layers.1.", ".layers.4."): each.clone() for key, each in sparse.items()}
    added = mtp_weights(tensors["model.language_model.norm.weight"])
    tensors |= {f"model.language_model.layers.4.{name}.weight": each for name, each in added.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.configure(folder, text_config=text | {"num_nextn_predict_layers": 1})
    return folder


def quietened(tensors):
    return tensors | {key: each * QUIET for key, each in tensors.items() if "o_proj" in key or "down_proj" in key}


def mtp_weights(final_norm):
    hidden = len(final_norm)
    added = {norm: 1 + torch.randn(hidden) / 10 for norm in ("enorm", "hnorm")}
    added["shared_head.norm"] = final_norm + torch.randn(hidden) / 10
    added["eh_proj"] = torch.eye(hidden, 2 * hidden) + torch.randn(hidden, 2 * hidden) * hidden**-0.5 / 8
    return added


def as_mtp_layer(folder, tensors, added):
    """Rewrite a saved model, so that its last layer and the `added` weights are its MTP layer."""
    config = json.loads((folder / "config.json").read_text())
    layers = config["num_hidden_layers"] - 1
    tensors = tensors | {f"model.layers.{layers}.{name}.weight": each for name, each in added.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config |= {key: each[:layers] for key, each in config.items() if key.endswith("_types")}
    config |= {"num_hidden_layers": layers, "num_nextn_predict_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))


def write_draft_model(served, folder):
    """A grouped-query model of one layer, with the embedding and head of what `write_predicting` wrote."""
    tensors = load_file(served / "plain/model.safetensors")
    model = tiny.random_model("mistral", num_hidden_layers=1)
    for key, each in model.state_dict().items():
        if "layers" not in key:
            each.copy_(tensors[key])
        elif "o_proj" in key or "down_proj" in key:
            each.mul_(QUIET / 2)
    model.save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def drafts_of(engine, submit):
    """The reply, and each guess with how many tokens were known then."""
    guesses, submit_plan = [], engine.submit

    def noting(plan):
        submit_plan(plan)
        on_device = engine.speculator.unread.wait().tolist() if engine.speculator.unread else []
        drafting = [chunk for chunk in plan.chunks if chunk.drafts]
        guesses.extend((len(chunk.sequence.tokens), fill_in(chunk.drafts, on_device)) for chunk in drafting)

    engine.submit = noting
    [reply] = generate(engine, [submit])
    del engine.submit
    return reply, guesses


def prediction_oracle(folder):
    """transformers' model and its MtpModel. That looks for the layer under the published models' numbers."""
    from transformers.modeling_layers import MtpModel  # The GPU check uses this file, and needs no oracle.

    model = tiny.oracle(folder)
    config = model.config
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}\..*"]
    config.num_mtp_layers = 1
    if getattr(config, "layer_types", None):
        config.mtp_layer_types = config.layer_types[:1]
    config.mtp_mlp_layer_types = ["sparse"]
    layer = MtpModel.from_pretrained(model).eval()
    if config.model_type == "glm_moe_dsa":  # Its block also returns its choice of rows, which MtpModel does not expect.
        layer.layers[0].mtp_block.register_forward_hook(lambda block, inputs, outputs: outputs[0])
    return model, layer
