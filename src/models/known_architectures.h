// The values of general.architecture in the release of llama.cpp whose presets we follow.
#pragma once

#include <algorithm>
#include <string_view>

#include "core/text.h"

namespace bitlathe {

/// With spaces between.
inline constexpr std::string_view kKnownArchitectures =
    "afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bailingmoe3 beam bert "
    "bitnet bloom chameleon chatglm clef clip clover_moe codeshell cogvlm cohere2 cohere2moe "
    "command-r dbrx deci deepseek deepseek2 deepseek2-ocr deepseek32 deepseek4 deepseek41 dflash "
    "domynedge dots1 dots3note dream eagle3 ernie4_5 ernie4_5-moe eurobert exaone exaone-moe "
    "exaone4 falcon falcon-h1 flint gemma gemma-embedding gemma-embedding2 gemma2 gemma3 gemma3n "
    "gemma4 gemma4-assistant glm-dsa glm4 glm4moe glm5-next gpt-oss gpt2 gptj gptneox granite "
    "granite_swa granitehybrid granitemoe graniteswitch grok grovemoe hrm_text hunyuan-dense "
    "hunyuan-moe hunyuan_vl hy_v3 hy_v4 inkling2 inkling2_loop internlm2 jais jais2 jamba "
    "jina-bert-v2 jina-bert-v3 k2-horizon kimi-k3 kimi-k31 kimi-linear kokoro kolibri1 laguna "
    "lfm2 lfm2moe lfm3 limite llada llada-moe llama llama-embed llama4 maincoder maion-coder "
    "mamba mamba2 maple mellum metis16 mimo2 minicpm minicpm3 minimax-01 minimax-m2 minimax-m3 "
    "mistral-large4 mistral3 mistral4 modern-bert moshi mpt muse-glimmer muse-spark nanbeige "
    "nemotron nemotron_h nemotron_h_moe neo-bert nomic-bert nomic-bert-moe olmo olmo2 olmoe "
    "openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plamo2 plamo3 plm pockettts "
    "qwen qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3tts qwen3vl "
    "qwen3vlmoe qwen4exp refact ricursive rnd1 rwkv6 rwkv6qwen2 rwkv7 seed_oss sensenova_u1 "
    "smallthinker smollm3 spark2_5 stablelm starcoder starcoder2 step35 t5 t5encoder talkie "
    "tiny-voca vllm-decision2 wavtokenizer-dec xing4_0 xverse zaya1 zonos3";

}  // namespace bitlathe
