// The lists come from building each model of transformers 5.27 without weights, and holding its
// modules, its checkpoint's names and its initialization against the rules of roles.cpp.
#include "models/compressed_tensors/loader_limits.h"

#include <algorithm>

#include "core/text.h"

namespace bitlathe {
namespace {

// clang-format off
constexpr std::string_view kConv1dModels =
    "decision_transformer gpt-sw3 gpt2 imagegpt openai-gpt ";
constexpr std::string_view kRebuiltModels =
    "axk2 cohere_asr_v2 cosmos3_edge cosmos3_omni deepseek_v4 ergo exaone gradium_phonon_tts gte "
    "hrm_text hy_v4 hy_v4_vl hy_v4_vl_text ibert inkling2 inkling2_loop inkling2_loop_text "
    "inkling2_text jina_embeddings_v3 lara_mini minimax_m3_vl mistral_large4 mistral_large4_text "
    "molmo2 molmo2_text molmo3 molmo3_text nemo_speechlm nomic_bert param2moe sarvam_moe "
    "segformer timesfm2_5 tipsv2 tipsv2_text_model unlimited_ocr zamba zamba2 ";
constexpr std::string_view kWeightReadingModels =
    "blt bridgetower chinese_clip_vision_model clap clipseg clvp cvt deimv2 depth_pro dinov2 "
    "dinov2_with_registers dinov3_vit falcon gpt_bigcode groupvit hiera ijepa kosmos-2 longt5 "
    "lw_detr mgp-str mlcd mlcd_vision_model modernbert modernbert-decoder modernvbert mt5 "
    "nanochat neomme owlv2 owlvit pe_audio pi05 pix2struct pop2piano pvt pvt_v2 radio "
    "recurrent_gemma rf_detr rwkv sapiens2 seggpt siglip siglip2 siglip2_vision_model "
    "siglip_text_model siglip_vision_model swin2sr switch_transformers t5 timesformer "
    "tipsv2_vision_model udop umt5 videoprism videoprism_vision_model vitdet vjepa2 xclip xlstm ";
constexpr std::string_view kRenamingModels =
    "audio-spectrogram-transformer bailing_hybrid beit d_fine deit dory glm5_next glm5_next_text "
    "grounding-dino hy_v3 kimi_linear laguna lfm3 lfm3_vl liquid_codec mask2former maskformer "
    "minicpm5_moe mm-grounding-dino oneformer pixio pp_doclayout_v3 pp_doclayout_v4 rt_detr "
    "rt_detr_v2 step3p7 swin videomae vision-encoder-decoder vit vit_mae vit_msn vivit ";
// clang-format on

}  // namespace

LoaderLimits::LoaderLimits(std::string_view model_type, std::string_view text_model_type) {
  const auto is_among = [&](std::string_view list) {
    return std::ranges::any_of(split(list, ' '), [&](std::string_view type) {
      return !type.empty() && (type == model_type || type == text_model_type);
    });
  };
  if (is_among(kConv1dModels)) obstacle = "its layers are Conv1D";
  if (is_among(kRebuiltModels)) obstacle = "transformers rebuilds its layers as it loads them";
  needs_weights = is_among(kWeightReadingModels);
  renames_layers = is_among(kRenamingModels);
}

}  // namespace bitlathe
