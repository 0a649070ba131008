// The ops that OneFlow lacks. libai/kernels checks their arguments and ties each to its gradient.
#pragma once

#include "registry.h"

namespace libai {

using Status = of::Maybe<void>;

inline user_op::OpRegistry NewOp(const char* name) {
  user_op::OpRegistry op = user_op::UserOpRegistryMgr::Get().CheckAndGetOpRegistry(name);
  op.NoGrad().SetDataTypeInferFn([](user_op::InferContext* c) {
    for (const auto& output : c->outputs()) c->SetOutputDType(output.first, 0, of::DataType::kFloat);
    return Status::Ok();
  });
  return op;
}

inline void Define(user_op::OpRegistry& op) {
  user_op::UserOpRegistryMgr::Get().Register(op.Finish().GetOrThrow().GetResult()).GetOrThrow();
}

// Offers the layout that splits every argument on `axis`, but for the named inputs, which stay whole.
inline void OfferSplit(user_op::SbpContext* c, int axis, const std::set<std::string>& whole = {}) {
  auto layout = c->NewBuilder();
  for (const auto& input : c->inputs()) {
    const user_op::OpArg argument(std::string(input.first), input.second);
    whole.count(input.first) ? layout.Broadcast(argument) : layout.Split(argument, axis);
  }
  layout.Split(c->outputs(), axis).Build();
}

inline const of::Shape& ShapeOf(user_op::SbpContext* c, const char* input) {
  return c->LogicalTensorDesc4InputArgNameAndIndex(input, 0).shape();
}

inline of::Shape WithAxis(of::Shape shape, Index size) {
  shape.push_back(size);
  return shape;
}

inline user_op::OpRegistry& WithDropout(user_op::OpRegistry& op) {
  return op.OptionalInput("first_sample").Attr<int64_t>("rows", 1).Attr<int64_t>("stream", 0)
      .Attr<int64_t>("threshold", 0).Attr<double>("gain", 1);
}

inline DropoutKey DropoutKeyOf(const Call& c) {
  return {c.Has("first_sample") ? *c.Data<Index>("first_sample") : 0, c.Attr<int64_t>("rows"),
          c.Attr<int64_t>("stream"), c.Attr<int64_t>("threshold"), float(c.Attr<double>("gain"))};
}

inline void RegisterDropout() {
  Define(WithDropout(NewOp("libai_dropout").Input("x")).Output("y")
      .SetLogicalTensorDescInferFn([](user_op::InferContext* c) {
        c->SetOutputShape("y", 0, c->InputShape("x", 0));
        return Status::Ok();
      })
      .SetGetSbpFn([](user_op::SbpContext* c) {
        for (int axis = 0; axis < ShapeOf(c, "x").NumAxes(); ++axis) OfferSplit(c, axis, {"first_sample"});
        return Status::Ok();
      }));
  Register({"libai_dropout", "x", [](const Call& c) {
    Dropout(DropoutKeyOf(c), *c.shard, c.Data("x"), c.Data("y"));
  }, /*sharded=*/true});
}

inline void RegisterStore() {
  Define(NewOp("libai_store").Input("buffer").Input("value").Attr<double>("scale")
      .SetLogicalTensorDescInferFn([](user_op::InferContext*) { return Status::Ok(); })
      .SetInputArgModifyFn([](const user_op::GetInputArgModifier& modifier, const user_op::UserOpConfWrapper&) {
        modifier("buffer", 0)->set_is_mutable(true);
        return Status::Ok();
      })
      .SetGetSbpFn([](user_op::SbpContext* c) {
        for (int axis = 0; axis < ShapeOf(c, "buffer").NumAxes(); ++axis) OfferSplit(c, axis);
        c->NewBuilder().PartialSum(c->inputs()).Build();
        return Status::Ok();
      }));
  Register({"libai_store", "value", [](const Call& c) {
    Scale(c.Count("value"), c.Attr<double>("scale"), c.Data("value"), c.Data("buffer"));
  }});
}

inline user_op::OpRegistry NewAttentionOp(const char* name) {
  user_op::OpRegistry op = NewOp(name);
  WithDropout(op.Input("query").OptionalInput("key").OptionalInput("value").OptionalInput("mask"))
      .Attr<bool>("causal").Attr<double>("scale")
      .SetGetSbpFn([](user_op::SbpContext* c) {
        const bool mask_per_sample = c->user_op_conf().has_input("mask", 0) && ShapeOf(c, "mask").At(0) != 1;
        mask_per_sample ? OfferSplit(c, 0, {"first_sample"}) : OfferSplit(c, 0, {"first_sample", "mask"});
        OfferSplit(c, 2, {"first_sample", "mask"});
        return Status::Ok();
      });
  return op;
}

inline Attention AttentionOf(const Call& c, const DropoutKey& dropout) {
  Attention a{*c.shard};
  const bool packed = !c.Has("key");
  a.keys = c.Shape(packed ? "query" : "key").At(1);
  a.pitch = c.Columns("query");
  a.width = packed ? a.pitch / 3 : a.pitch;
  a.q = c.Data("query");
  a.k = packed ? a.q + a.width : c.Data("key");
  a.v = packed ? a.k + a.width : c.Data("value");
  if (c.Has("mask")) {
    const of::ShapeView shape = c.Shape("mask");
    a.optional_mask = c.Data<bool>("mask");
    a.mask_batch_stride = shape.At(0) == 1 ? 0 : shape.Count(1);
    a.mask_query_stride = shape.At(2) == 1 ? 0 : a.keys;
  }
  a.causal = c.Attr<bool>("causal");
  a.scale = c.Attr<double>("scale");
  a.optional_dropout = c.Has("first_sample") ? &dropout : nullptr;
  return a;
}

inline void RegisterAttention() {
  Define(NewAttentionOp("libai_attention").Output("out")
      .SetLogicalTensorDescInferFn([](user_op::InferContext* c) {
        of::Shape shape = c->InputShape("query", 0);
        if (!c->has_input("key", 0)) shape.Set(3, shape.At(3) / 3);
        c->SetOutputShape("out", 0, shape);
        return Status::Ok();
      }));
  Register({"libai_attention", "query", [](const Call& c) {
    Attend(AttentionOf(c, DropoutKeyOf(c)), c.Data("out"));
  }, /*sharded=*/true});

  Define(NewAttentionOp("libai_attention_grad").Input("dout")
      .Output("dquery").OptionalOutput("dkey").OptionalOutput("dvalue")
      .SetLogicalTensorDescInferFn([](user_op::InferContext* c) {
        for (const auto& output : c->outputs()) {
          c->SetOutputShape(output.first, 0, c->InputShape(output.first.substr(1), 0));
        }
        return Status::Ok();
      }));
  Register({"libai_attention_grad", "query", [](const Call& c) {
    const DropoutKey dropout = DropoutKeyOf(c);
    const Attention a = AttentionOf(c, dropout);
    float* dq = c.Data("dquery");
    if (c.Has("key")) return AttendGrad(a, c.Data("dout"), dq, c.Data("dkey"), c.Data("dvalue"));
    AttendGrad(a, c.Data("dout"), dq, dq + a.width, dq + 2 * a.width);
  }, /*sharded=*/true});
}

inline Status OfferTokenSplits(user_op::SbpContext* c) {
  for (int axis = 0; axis < ShapeOf(c, "labels").NumAxes(); ++axis) OfferSplit(c, axis);
  return Status::Ok();
}

inline void RegisterCrossEntropy() {
  constexpr Index kSummaryFloats = sizeof(LogitSummary) / sizeof(float);
  constexpr Index kNormaliserFloats = sizeof(Normaliser) / sizeof(float);
  Define(NewOp("libai_summarise_logits").Input("logits").Input("labels").Output("summaries")
      .Attr<int64_t>("slots")
      .SetLogicalTensorDescInferFn([](user_op::InferContext* c) {
        const Index floats = c->Attr<int64_t>("slots") * kSummaryFloats;
        c->SetOutputShape("summaries", 0, WithAxis(c->InputShape("labels", 0), floats));
        return Status::Ok();
      })
      .SetGetSbpFn([](user_op::SbpContext* c) {
        c->NewBuilder().Split(user_op::OpArg("logits", 0), ShapeOf(c, "labels").NumAxes())
            .Broadcast(user_op::OpArg("labels", 0)).PartialSum(c->outputs()).Build();
        return OfferTokenSplits(c);
      }));
  Register({"libai_summarise_logits", "logits", [](const Call& c) {
    SummariseLogits(c.Count("labels"), *c.shard, c.Attr<int64_t>("slots"), c.Data("logits"),
                    c.Data<Index>("labels"), c.Data<LogitSummary>("summaries"));
  }, /*sharded=*/true});

  Define(NewOp("libai_cross_entropy").Input("summaries").Input("labels").Output("loss").Output("normalisers")
      .Attr<int64_t>("classes").SetGetSbpFn(OfferTokenSplits)
      .SetLogicalTensorDescInferFn([](user_op::InferContext* c) {
        c->SetOutputShape("loss", 0, c->InputShape("labels", 0));
        c->SetOutputShape("normalisers", 0, WithAxis(c->InputShape("labels", 0), kNormaliserFloats));
        return Status::Ok();
      }));
  Register({"libai_cross_entropy", "summaries", [](const Call& c) {
    CrossEntropy(c.Count("labels"), c.Columns("summaries") / kSummaryFloats, c.Attr<int64_t>("classes"),
                 c.Data<LogitSummary>("summaries"), c.Data<Index>("labels"), c.Data("loss"),
                 c.Data<Normaliser>("normalisers"));
  }});

  Define(NewOp("libai_cross_entropy_grad").Input("logits").Input("labels").Input("normalisers").Input("dloss")
      .Output("dlogits")
      .SetLogicalTensorDescInferFn([](user_op::InferContext* c) {
        c->SetOutputShape("dlogits", 0, c->InputShape("logits", 0));
        return Status::Ok();
      })
      .SetGetSbpFn([](user_op::SbpContext* c) {
        OfferSplit(c, ShapeOf(c, "labels").NumAxes(), {"labels", "normalisers", "dloss"});
        return OfferTokenSplits(c);
      }));
  Register({"libai_cross_entropy_grad", "logits", [](const Call& c) {
    CrossEntropyGrad(c.Count("labels"), *c.shard, c.Data("logits"), c.Data<Index>("labels"),
                     c.Data<Normaliser>("normalisers"), c.Data("dloss"), c.Data("dlogits"));
  }, /*sharded=*/true});
}

}  // namespace libai
